"""GPUs, their streams, and copies on them. Loads no framework, and a driver only on demand."""
