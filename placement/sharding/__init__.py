"""Data parallelism as a rewrite, with its collectives. Start at `shard`."""
