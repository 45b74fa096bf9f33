"""Memory, handles, channels and names. Nothing here has a socket or reads the clock."""
