"""What a solve on a Pyomo solver reports: its result, its trace, its log and its model file."""
