"""A run's folder: what it holds, and whether a config may resume the run in it."""
