"""Tensors in memory, and what an export needs of any data. Nothing here knows a framework."""
