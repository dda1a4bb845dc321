"""The rival implementations among which a GPU chooses, and the trial that each gets on it."""

from collections.abc import Callable
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import torch

from longcarry.kernels import checks
from longcarry.kernels.backends import PORTABLE, Kernels
from longcarry.kernels.checks import Case
from longcarry.kernels.common.compiling import compiled_if
from longcarry.kernels.window_attention import WindowAttention

TIMED_CALLS = 15


def candidates(operation: str) -> dict[str, Any]:
    """By name. The one that is expected to be the fastest comes first, and wins a tie."""
    from longcarry.kernels.mlp import fused as fused_mlp
    from longcarry.kernels.mlp.operators import BACKWARD_TILES, FORWARD_TILES
    from longcarry.kernels.window_attention import flex
    from longcarry.kernels.window_attention import fused as fused_window

    if operation == "window_attention":
        own = {f"Triton, {name} tiles": fused_window.with_tiles(name) for name in fused_window.TILES}
        return own | {"FlexAttention": flex.window_attention}
    function = getattr(fused_mlp, operation)
    fused = {}
    for forward, backward in product(FORWARD_TILES, BACKWARD_TILES):
        fused[f"Triton, {forward} and {backward} tiles"] = partial(function, tiles=(forward, backward))
    return fused | {"library": getattr(PORTABLE, operation)}


def trial(candidate: Any, case: Case, compiled: bool) -> float | str:
    """The seconds of a forward and backward pass, or what is wrong with the candidate."""
    if isinstance(candidate, WindowAttention):
        candidate = _with_one_mask(candidate._replace(attend=compiled_if(compiled, candidate.attend)), case)
    else:
        candidate = compiled_if(compiled, candidate)
    kernels = PORTABLE._replace(**{case.operation: candidate})
    return checks.fault(kernels, case) or gpu_seconds(_both_passes(kernels, case))


def _with_one_mask(attention: WindowAttention, case: Case) -> WindowAttention:
    """A run builds the mask once for all layers, so it is left out of the time."""
    q, k, _, first, _ = case.arguments
    mask = attention.mask(first, k.shape[1] - q.shape[1])
    return attention._replace(mask=lambda *_: mask)


def _both_passes(kernels: Kernels, case: Case) -> Callable[[], object]:
    case, leaves = checks.with_leaves(case)

    def passes() -> object:
        outputs = checks.call(kernels, case)
        return torch.autograd.grad(outputs, leaves, [output.detach() for output in outputs])

    return passes


def gpu_seconds(function: Callable[[], object], calls: int = TIMED_CALLS) -> float:
    """The median of the GPU's own time for a call, by device events. `function` must have been called before."""
    filler = torch.empty(2**27, device="cuda")
    seconds = []
    for _ in range(calls):
        began = torch.cuda.Event(enable_timing=True)
        ended = torch.cuda.Event(enable_timing=True)
        # This empties the GPU's cache. It also lets the host run ahead, as the host does within a step.
        for _ in range(32):
            filler.zero_()
        began.record()
        function()
        ended.record()
        ended.synchronize()
        seconds.append(began.elapsed_time(ended) / 1000)
    return median(seconds)
