"""Layers and noise that work alone, outside a predictor."""
