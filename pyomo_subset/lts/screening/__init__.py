"""The robust default: outlier detection and size selection."""
