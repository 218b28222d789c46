"""The on-disk store."""
