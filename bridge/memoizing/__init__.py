"""`bridge.memoize`, which is `functools.cache` for the whole machine."""
