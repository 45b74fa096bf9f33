"""A search service, and the things that it loads."""
