"""The part that runs in Dask's scheduler.

It is pickled by value and imports nothing else of Bridge, so a scheduler need not have Bridge.
"""
