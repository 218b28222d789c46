"""One scene's task: decode, count and gather into a part."""
