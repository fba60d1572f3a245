"""Where a vision model is wrong and what it has never seen, at about the cost of one forward pass."""
