"""Judging a predictor on labelled data."""
