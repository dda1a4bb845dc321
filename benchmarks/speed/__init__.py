"""`make bench`: longcarry beside its peers, in one run."""
