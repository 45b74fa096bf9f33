"""Message types, their codec, and the requesting end of a ZeroMQ connection."""
