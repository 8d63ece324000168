"""What every layer runs on: compilation, threads, deadlines, options and safe file writes."""
