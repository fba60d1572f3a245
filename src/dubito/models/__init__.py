"""Architectures that dubito trains, and the bundled weights."""
