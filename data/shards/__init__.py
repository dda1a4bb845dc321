"""The shard format: writing, opening and checking a corpus."""
