"""Training a model on labelled images, on one device or under ``torchrun``."""
