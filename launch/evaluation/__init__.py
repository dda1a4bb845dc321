"""Held-out figures, alike for the trainer and for `longcarry eval`."""
