"""For each task: how predictions are drawn and written to files."""
