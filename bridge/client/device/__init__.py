"""The routes of tensors that are on a GPU, or wanted on one. Loaded on first use."""
