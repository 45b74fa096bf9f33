"""Events, and both ends of the socket that carries them."""
