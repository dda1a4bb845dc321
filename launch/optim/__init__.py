"""How the weights are updated: the optimizer, Muon's work across ranks, and the learning-rate schedule."""
