"""The selection repeated on samples of the rows: folds and resamples."""
