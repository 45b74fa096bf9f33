"""Run this after write.py, in an environment that has Bridge and DuckDB. It needs no Polars."""

import duckdb

import bridge

trips = duckdb.from_arrow(bridge.connect().from_arrow("trips", take=True))
print(trips.aggregate("city, sum(km)").order("city").fetchall())
