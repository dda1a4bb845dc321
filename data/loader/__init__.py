"""The way from shards to a step's micro-batches."""
