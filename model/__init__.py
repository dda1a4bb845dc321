"""The decoder, its memory and its carried state. Nothing here knows of ranks."""
