"""The on-disk store: a Zarr v3 group whose shards are also plain memory maps."""
