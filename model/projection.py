"""Several projections of one input, as one matrix product.

The weights stay parameters of their own, as checkpoints and Muon need them, and are joined for each call.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

Projection = tuple[Tensor, Tensor | None]  # a weight and its bias

ALIGNMENT = 16  # a GPU's fast matrix products need rows that begin at a multiple of 16 bytes, and prefer 32


def project(x: Tensor, projections: list[Projection]) -> Tensor:
    """The results side by side."""
    if not torch.compiler.is_compiling() and x.shape[:-1].numel() < x.shape[-1]:
        # With few tokens, as in decoding, the results are less to copy than the weights.
        return torch.cat([F.linear(x, weight, bias) for weight, bias in projections], -1)
    joined = torch.cat([weight for weight, _ in projections])
    if all(bias is None for _, bias in projections):
        return F.linear(x, joined)
    biases = [weight.new_zeros(len(weight)) if bias is None else bias for weight, bias in projections]
    return F.linear(x, joined, torch.cat(biases))


def project_apart(x: Tensor, projections: list[Projection]) -> list[Tensor]:
    """Each result as a tensor of its own."""
    sizes = [len(weight) for weight, _ in projections]
    padding = x.new_zeros(-sum(sizes) % ALIGNMENT, x.shape[-1])
    parts = project(x, [*projections, (padding, None)]).split([*sizes, len(padding)], -1)
    return [part.contiguous() for part in parts[:-1]]
