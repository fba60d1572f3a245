"""For each task: how predictions are measured against labels."""
