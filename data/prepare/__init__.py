"""Making shards and tokenizers, before any training."""
