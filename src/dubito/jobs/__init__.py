"""Running a predictor over many files."""
