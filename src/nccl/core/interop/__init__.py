"""torch tensors and CuPy arrays in the collectives library's own memory."""
