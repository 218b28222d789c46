"""A synthetic landscape to try the real job on."""
