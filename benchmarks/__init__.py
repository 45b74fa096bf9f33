"""Bridge beside its peers. `scripts/bench` runs these; `docs/performance.md` has the method."""
