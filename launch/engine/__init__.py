"""Everything that touches DeepSpeed. It imports nothing here, so that `settings` can be read without DeepSpeed."""
