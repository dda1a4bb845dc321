"""The tests that `longcarry doctor` runs on each node, and the table of their results."""
