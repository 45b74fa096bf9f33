"""Run this in an environment that has Bridge and Polars, and then query.py in another."""

import polars as pl

import bridge

trips = pl.DataFrame({"city": ["Oslo", "Lima", "Oslo"], "km": [3, 11, 5]})
bridge.connect().put(trips, name="trips")
