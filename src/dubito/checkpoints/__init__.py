"""The saved folder: versioned JSON beside safetensors. Nothing in it is code."""
