"""The Arrow Flight server of `bridge flight`. It is an ordinary client of the worker."""
