"""One shard's task: parts, scaled and in SEQ order."""
