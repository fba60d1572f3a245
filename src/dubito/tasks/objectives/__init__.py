"""For each task: how a model is trained for it."""
