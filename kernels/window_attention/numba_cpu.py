"""Window attention on a CPU, in Numba. This file splits the work into tasks, and runs them on torch's threads.

A task is a range of one row's tokens, for one key/value head. numba_kernels.py does the arithmetic.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longcarry.kernels.common.numba_math import ROWS, VECTOR_WIDTH, in_threads
from longcarry.kernels.window_attention import numba_kernels
from longcarry.kernels.window_attention.operator import LOG2_E, as_operator, score_scale

TASKS_PER_THREAD = 3  # Tasks differ in cost, so each thread gets several.


class Task(NamedTuple):
    queries: tuple[int, slice, int]  # The row, the tokens and the key/value head, as an index into [B, T, G, ...].
    keys: tuple[int, slice, int]  # The same for the keys that those queries see.
    inputs: tuple[Any, ...]  # The arguments with which both the forward and the backward kernel begin.


def _by_group(x: Tensor, groups: int) -> np.ndarray:
    """[B, T, H, d] as [B, T, G, H / G, d] in fp32. A tensor [B, T, H] is taken to have d = 1."""
    rows, length, heads = x.shape[:3]
    return x.detach().reshape(rows, length, groups, heads // groups, -1).float().numpy()


def _zeros(*shape: int) -> np.ndarray:
    """torch allocates, because it aligns to a cache line. NumPy fills, because it uses no other thread."""
    zeros = torch.empty(shape, dtype=torch.float32).numpy()
    zeros.fill(0)
    return zeros


def _padded(x: np.ndarray) -> np.ndarray:
    """A copy of keys or values [S, d], padded with zeros so that `product` can read whole blocks of it."""
    count, head_dim = x.shape
    padded = _zeros(count + ROWS, math.ceil(head_dim / VECTOR_WIDTH) * VECTOR_WIDTH)
    padded[:count, :head_dim] = x
    return padded


def _run_tasks(
    work: Callable[[Task], Any], q: Tensor, k: Tensor, v: Tensor, first: Tensor, softcap: float | None
) -> Iterator[Any]:
    """Call `work` for every task. The results come in a fixed order, and each is waited for when it is taken."""
    rows, length, _, head_dim = q.shape
    groups = k.shape[2]
    carried = k.shape[1] - length
    tasks_per_row = math.ceil(TASKS_PER_THREAD * torch.get_num_threads() / (rows * groups))
    tokens_per_task = max(numba_kernels.TILE, math.ceil(length / tasks_per_row))
    queries = _by_group(q, groups)
    keys = _by_group(k, groups)
    values = _by_group(v, groups)
    first_keys = first.numpy()
    scale = score_scale(head_dim, softcap)
    cap = np.float32(LOG2_E * (softcap or 0))

    def run_task(where: tuple[int, int, int]) -> Any:
        row, group, begin = where
        tokens = slice(begin, begin + tokens_per_task)
        low = first_keys[row, begin]  # The task gets the keys from this one on, and counts them from here.
        query_index = (row, tokens, group)
        key_index = (row, slice(low, carried + tokens.stop), group)
        inputs = (
            queries[query_index],
            _padded(keys[key_index][:, 0]),
            _padded(values[key_index][:, 0]),
            first_keys[row, tokens] - low,
            carried + begin - low,
            scale,
            cap,
        )
        return work(Task(query_index, key_index, inputs))

    return in_threads(run_task, product(range(rows), range(groups), range(0, length, tokens_per_task)))


def _forward(q: Tensor, k: Tensor, v: Tensor, first: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    groups = k.shape[2]
    out = torch.empty(q.shape, dtype=torch.float32)
    lse = torch.empty(q.shape[:3], dtype=torch.float32)
    out_array = _by_group(out, groups)
    lse_array = _by_group(lse, groups)

    def work(task: Task) -> None:
        numba_kernels.forward(*task.inputs, out_array[task.queries], lse_array[task.queries])

    list(_run_tasks(work, q, k, v, first, softcap))  # This waits for all tasks.
    return out.to(q.dtype), lse


def _backward(tensors: list[Tensor], first: Tensor, softcap: float | None) -> list[Tensor]:
    q, k, v, d_out, lse, shift = tensors
    groups, head_dim = k.shape[2:]
    d_q = torch.zeros(q.shape, dtype=torch.float32)
    d_k = torch.zeros(k.shape, dtype=torch.float32)
    d_v = torch.zeros(v.shape, dtype=torch.float32)
    per_query = [_by_group(x, groups) for x in (d_out, lse, shift, d_q)]

    def work(task: Task) -> tuple[tuple[int, slice, int], np.ndarray, np.ndarray]:
        _, padded_keys, *_ = task.inputs
        d_keys, d_values = _zeros(2, *padded_keys.shape)
        numba_kernels.backward(*task.inputs, *(x[task.queries] for x in per_query), d_keys, d_values)
        return task.keys, d_keys[:-ROWS, :head_dim], d_values[:-ROWS, :head_dim]

    # Neighbouring tasks see some of the same keys. This thread adds their parts in order, so the sums are repeatable.
    for key_index, d_keys, d_values in _run_tasks(work, q, k, v, first, softcap):
        d_k.numpy()[key_index] += d_keys
        d_v.numpy()[key_index] += d_values
    return [gradient.to(q.dtype) for gradient in (d_q, d_k, d_v)]


window_attention = as_operator("cpu_window_attention", _forward, _backward)
