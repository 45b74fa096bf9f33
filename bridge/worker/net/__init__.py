"""The worker's sockets, and the loop that serves them."""
