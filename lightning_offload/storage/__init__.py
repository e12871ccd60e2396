"""Memory on the host and on disk, and what moves bytes between them and the devices."""
