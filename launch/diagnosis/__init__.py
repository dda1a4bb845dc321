"""`longcarry doctor`."""
