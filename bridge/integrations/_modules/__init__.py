"""Shares a PyTorch module, and makes another module of the same structure behave as it did."""
