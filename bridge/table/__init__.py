"""The worker's indexes over the shared handle table. No sockets, and no clock."""
