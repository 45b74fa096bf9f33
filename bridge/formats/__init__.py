"""Tensors and Arrow data, to and from the bytes of a block."""
