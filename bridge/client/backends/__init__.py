"""The two ways to a worker's handles: through shared memory, or by requests."""
