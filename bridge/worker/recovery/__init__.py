"""What outlives a worker, and how the next one takes over."""
