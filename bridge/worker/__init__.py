"""The worker process: allocator, reclaiming and the ZeroMQ loop."""
