"""The checkpoint format, and the writing of checkpoints."""
