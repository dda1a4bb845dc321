"""From users' files to micro-batches. Imports run one way: prepare, loader, shards, formats and tokenizer, files."""
