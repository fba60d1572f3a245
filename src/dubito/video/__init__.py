"""Carrying a summary from frame to frame."""
