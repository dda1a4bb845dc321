"""The MLP as its equation reads. The tests compare every back end with it."""

from torch import Tensor

from longcarry.kernels.tokenwise.reference import swiglu


def mlp(x: Tensor, W_gate: Tensor, W_up: Tensor, W_down: Tensor) -> Tensor:
    return swiglu(x @ W_gate.T, x @ W_up.T) @ W_down.T
