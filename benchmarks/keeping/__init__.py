"""Values that are loaded once and kept: models, caches, spilling and persistence."""
