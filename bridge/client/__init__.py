"""The Python client: its connection, its routes and its views."""
