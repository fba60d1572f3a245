"""How draws are computed: a plain loop as the reference, and one fast path that must equal it."""
