"""What `bridge top` reads, and how it shows it."""
