"""The worker process. It reads no data, and so never loads NumPy."""
