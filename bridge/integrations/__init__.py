"""Bridge inside other libraries. Each module loads only its own."""
