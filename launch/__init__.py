"""The command line and the trainer."""
