"""All device code. It loads no framework, and a driver only on demand.

A client's host code uses only `api`. The worker, which must not load NumPy, uses `devices` and
`copies`.
"""
