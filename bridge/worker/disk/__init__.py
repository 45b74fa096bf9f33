"""Spilled blocks and persisted values, in `data_dir`. `docs/storage.md` has the format."""
