"""The process that outlives each worker, and holds all that must not be lost with one."""
