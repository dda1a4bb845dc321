"""The process, its device and its fellow ranks."""
