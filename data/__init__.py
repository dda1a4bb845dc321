"""Shards, lanes and packing."""
