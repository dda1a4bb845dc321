"""The rival implementations among which a GPU chooses, and the trial that each gets on it."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from longcarry.kernels import checks
from longcarry.kernels.backends import PORTABLE, Kernels
from longcarry.kernels.checks import Case
from longcarry.kernels.common.compiling import compiled_if
from longcarry.kernels.mlp import library
from longcarry.kernels.window_attention import WindowAttention

TIMED_CALLS = 15
PIECE = 2**16  # values, which is some tens of tokens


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
    return fused | {"library": library.mlp if operation == "mlp" else PORTABLE.fp8_mlp}


def is_distinct(name: str, case: Case) -> bool:
    """Where the fused MLP does not apply, it runs the library's products too."""
    from longcarry.kernels.mlp.fused import applies

    return case.operation == "window_attention" or name == "library" or applies(case.arguments[3])


class Trial:
    """A stricter check than that at each start, since a race in a pipelined kernel may spoil only a tile or two."""

    def __init__(self, case: Case, compiled: bool) -> None:
        self.case = case
        self.compiled = compiled
        self.expected = checks.results(PORTABLE, case, torch.float32)

    def outcome(self, candidate: Any) -> float | str:
        """The seconds of a forward and backward pass, or what is wrong with the candidate."""
        try:
            kernels = PORTABLE._replace(**{self.case.operation: self._as_in_a_run(candidate)})
            return self._fault(kernels) or gpu_seconds(_both_passes(kernels, self.case))
        except Exception as error:  # whatever a compiler raises, another candidate may still run
            return f"failed with {type(error).__name__}: {error}"

    def _as_in_a_run(self, candidate: Any) -> Any:
        if not isinstance(candidate, WindowAttention):
            return compiled_if(self.compiled, candidate)
        q, k, _, first, _ = self.case.arguments
        mask = candidate.mask(first, k.shape[1] - q.shape[1])  # once for all layers, so it is left out of the time
        return WindowAttention(lambda *_: mask, compiled_if(self.compiled, candidate.attend))

    def _fault(self, kernels: Kernels) -> str | None:
        actual = checks.results(kernels, self.case)
        worst = max(map(worst_piece, actual, self.expected))
        if too_large := checks.excess(worst, self.case):
            return too_large
        again = checks.results(kernels, self.case)
        return "gives other results when it is called again" if max(map(checks.relative_error, again, actual)) else None


def worst_piece(actual: Tensor, expected: Tensor) -> float:
    """The largest error in any piece, beside that piece's norm or the mean piece's, whichever is larger."""

    def norms(x: Tensor) -> Tensor:
        return F.pad(x.flatten(), (0, -x.numel() % PIECE)).view(-1, PIECE).norm(dim=1)

    sizes = norms(expected)
    errors = norms(actual - expected) / sizes.clamp(min=sizes.mean()).clamp(min=1e-30)
    return errors.nan_to_num(math.inf, math.inf).max().item()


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
