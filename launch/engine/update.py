"""A cheaper update for ZeRO-1 in bf16, where each rank has summed its own gradients until the step's end.

DeepSpeed's bf16 optimizer copies all the sums, scales them, sends them all to every rank and copies them back. Every
rank then takes the norm of all of them, clips all of them, and zeroes them twice. Here the sums are reduced in place,
and a rank receives, measures and clips only its partition.
"""

import math
from functools import partial
from typing import Any

import torch
from deepspeed.runtime import bf16_optimizer
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

from longcarry.launch.engine.gradient_sums import GradientSums
from longcarry.launch.runtime.ranks import Ranks

PIECE = 2**24  # values; on a CPU, the norm of a much longer tensor loses accuracy


def update_in_place(engine: Any, sums: GradientSums, ranks: Ranks) -> None:
    """Replace the reduction and the optimizer's step in DeepSpeed's `engine`, which then zeroes the sums."""
    engine.enable_backward_allreduce = False
    engine.optimizer.step = partial(_step, engine.optimizer, sums, ranks)


@torch.no_grad()
def _step(zero: BF16_Optimizer, sums: GradientSums, ranks: Ranks) -> None:
    sums.finish()
    gradients = zero.fp32_groups_gradient_flat_partition
    pieces = [piece for gradient in gradients for piece in gradient.split(PIECE)]
    own_norm = torch.nn.utils.get_total_norm(pieces)
    norm = math.sqrt(ranks.all_reduce_sum(own_norm.square()).item())
    zero._global_grad_norm = norm
    zero.overflow = bf16_optimizer.is_invalid_grad_norm(norm)
    if zero.overflow:
        return
    scale = zero.clip_grad / (norm + 1e-6)  # as DeepSpeed clips in every other layout
    for weights, gradient in zip(zero.fp32_groups_flat_partition, gradients, strict=True):
        weights.grad = gradient.mul_(scale) if 0 < scale < 1 else gradient
    zero.optimizer.step()
    zero._lazy_init_hp_params_optimizer_state()
    zero.update_lp_params()
