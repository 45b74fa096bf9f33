"""One copy of a dataset for all of a machine's processes. `docs/architecture.md` explains it."""
