"""Evidence about an error, from features or from another model."""
