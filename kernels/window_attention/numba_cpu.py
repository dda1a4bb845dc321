"""Window attention on a CPU's cores, in Numba. A task is a row, a key/value head and a span of tokens."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longcarry.kernels.common.numba_math import LANES, ROWS, in_threads
from longcarry.kernels.window_attention import numba_kernels as blocks
from longcarry.kernels.window_attention.operator import LOG2_E, as_operator, score_scale


class Task(NamedTuple):
    queries: tuple[int, slice, int]  # into [B, T, G, ...]
    keys: tuple[int, slice, int]
    inputs: tuple[Any, ...]  # what both kernels begin with


def _by_group(x: Tensor, groups: int) -> np.ndarray:
    """[B, T, H, d] or [B, T, H] as [B, T, G, H / G, d or 1]."""
    return x.detach().reshape(*x.shape[:2], groups, x.shape[2] // groups, -1).float().numpy()


def _zeros(*shape: int) -> np.ndarray:
    """Aligned to a cache line, as NumPy's are not, and filled by this thread alone."""
    zeros = torch.empty(shape, dtype=torch.float32).numpy()
    zeros.fill(0)
    return zeros


def _padded(x: np.ndarray) -> np.ndarray:
    padded = _zeros(len(x) + ROWS, -(-x.shape[1] // LANES) * LANES)
    padded[: len(x), : x.shape[1]] = x
    return padded


def _run(
    work: Callable[[Task], Any], q: Tensor, k: Tensor, v: Tensor, first: Tensor, softcap: float | None
) -> Iterator[Any]:
    (rows, length, _, width), groups, threads = q.shape, k.shape[2], torch.get_num_threads()
    carried, span = k.shape[1] - length, max(blocks.TILE, -(-length // -(-3 * threads // (rows * groups))))
    queries, keys, values, firsts = _by_group(q, groups), _by_group(k, groups), _by_group(v, groups), first.numpy()
    cap = np.float32(LOG2_E * (softcap or 0))

    def task(place: tuple[int, int, int]) -> Any:
        row, group, begin = place
        low, tokens = firsts[row, begin], slice(begin, begin + span)
        own, seen = (row, tokens, group), (row, slice(low, carried + tokens.stop), group)
        kv = (_padded(x[seen][:, 0]) for x in (keys, values))
        ranges = firsts[row, tokens] - low, carried + begin - low
        return work(Task(own, seen, (queries[own], *kv, *ranges, score_scale(width, softcap), cap)))

    return in_threads(task, product(range(rows), range(groups), range(0, length, span)))


def _forward(q: Tensor, k: Tensor, v: Tensor, first: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    out, lse = (torch.empty(shape, dtype=torch.float32) for shape in (q.shape, q.shape[:3]))
    outputs = [_by_group(x, k.shape[2]) for x in (out, lse)]
    list(_run(lambda task: blocks.forward(*task.inputs, *(x[task.queries] for x in outputs)), q, k, v, first, softcap))
    return out.to(q.dtype), lse


def _backward(given: list[Tensor], first: Tensor, softcap: float | None) -> list[Tensor]:
    q, k, v, *by_query = given
    width, (d_q, d_k, d_v) = q.shape[3], (torch.zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
    arrays = [_by_group(x, k.shape[2]) for x in (*by_query, d_q)]

    def work(task: Task) -> tuple[Any, np.ndarray]:
        sums = _zeros(2, *task.inputs[1].shape)
        blocks.backward(*task.inputs, *(x[task.queries] for x in arrays), *sums)
        return task.keys, sums[:, :-ROWS, :width]

    for keys, (of_keys, of_values) in _run(work, q, k, v, first, softcap):
        d_k.numpy()[keys] += of_keys
        d_v.numpy()[keys] += of_values
    return [gradient.to(q.dtype) for gradient in (d_q, d_k, d_v)]


window_attention = as_operator("cpu_window_attention", _forward, _backward)
