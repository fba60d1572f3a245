"""Training a segmenter on a labelled folder."""
