"""A run's folder: what it holds, and whether a config may go on from it."""
