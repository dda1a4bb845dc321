"""Time each kernel beside its peers, forward and backward, from an empty state.

Every side's values are compared with those of the portable back end in fp32.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.rival import operations as peers
from benchmarks.rival import softmax
from benchmarks.rival.compilers import prepare
from benchmarks.rival.packing import Packing
from benchmarks.speed.job import Job, explain
from benchmarks.speed.measure import memory_of, seconds_of
from benchmarks.speed.table import Row
from benchmarks.speed.workload import mixed_lengths, overrides_for
from longcarry.configs.load import load_config
from longcarry.kernels.backends import PORTABLE, Kernels, numba_kernels, triton_kernels
from longcarry.kernels.checks import TOLERANCE, relative_error
from longcarry.launch.runtime.allocator import keep_freed_memory
from longcarry.launch.runtime.precision import DTYPES
from longcarry.model.positions import first_keys

Side = Callable[..., Tensor]  # One implementation, as a function of a case's inputs.


class Case(NamedTuple):
    what: str
    inputs: list[Tensor]  # Each of them gets a gradient.
    ours: Callable[[Kernels], Side]
    peers: dict[str, Callable[[], Side]]  # Each is built only in its turn, because building can fail too.
    flops: float = 0.0
    note: str = ""


class Cases:
    """Each public method yields the cases of one operation."""

    def __init__(self, job: Job) -> None:
        recipe = "qwen2-0.5b-dsrn-moda" if job.is_gpu_set else "small"
        config = load_config(recipe, overrides_for(job, recipe))
        self.job = job
        self.model = config.model
        self.dtype = DTYPES[config.train.precision]
        if job.device == "cuda":
            self.rows = 4
        else:
            self.rows = 2 if job.dry_run else 1
        self.tokens = self.rows * config.data.chunk if job.is_gpu_set else config.data.chunk // 2

    def _normal(self, *shape: int, fp32: bool = False) -> Tensor:
        return torch.randn(shape, dtype=torch.float32 if fp32 else self.dtype, device=self.job.device)

    def _layouts(self) -> Iterator[tuple[str, Packing]]:
        starts = np.zeros(self.tokens, bool)
        yield "one long row", Packing.of(starts[None], self.job.device)
        starts[mixed_lengths(self.tokens, self.job).cumsum()[:-1]] = True
        yield "short documents", Packing.of(starts.reshape(self.rows, -1), self.job.device)

    def _qkv(self, packing: Packing) -> list[Tensor]:
        counts = (self.model.num_attention_heads, self.model.num_key_value_heads, self.model.num_key_value_heads)
        return [self._normal(*packing.starts.shape, count, self.model.head_dim) for count in counts]

    def _compiled(self, function: Side, *first: object) -> Side:
        """`function` with its first arguments bound. The GPU set also compiles it."""
        if self.job.is_gpu_set:
            function = torch.compile(function, dynamic=False)
        return partial(function, *first)

    def scan(self) -> Iterator[Case]:
        def ours(starts: Tensor, state: Tensor, kernels: Kernels) -> Side:
            def side(
                inputs: Tensor, bias: Tensor, surprise: Tensor | None = None, weight: Tensor | None = None
            ) -> Tensor:
                states, _ = kernels.gated_scan(inputs, bias, starts, state, surprise, weight)
                return states

            return side

        def peer(starts: Tensor, inputs: Tensor, *others: Tensor) -> Tensor:
            return peers.scan(*peers.scan_inputs(starts, *inputs.chunk(2, -1), *others))

        for state, width in (("fast", self.model.hidden_size), ("slow", self.model.dsrn.state_dim)):
            for layout, packing in self._layouts():
                starts = packing.starts
                shape = starts.shape
                inputs = [self._normal(*shape, 2 * width), self._normal(width, fp32=True) - 3]
                if state == "slow":
                    inputs += [self._normal(*shape, fp32=True).abs(), self._normal(width, fp32=True).abs()]
                zero = torch.zeros(shape[0], width, device=self.job.device)
                fla = {"fla-core, gates compiled": partial(self._compiled, peer, starts)} if self.job.is_gpu_set else {}
                yield Case(f"{state} scan, {layout}", inputs, partial(ours, starts, zero), fla)

    def linear(self) -> Iterator[Case]:
        heads = self.model.num_attention_heads
        groups = self.model.num_key_value_heads
        head_dim = self.model.head_dim

        def ours(starts: Tensor, kernels: Kernels) -> Side:
            sums = torch.zeros(len(starts), groups, head_dim + 1, head_dim, device=self.job.device)
            return lambda q, k, v: kernels.linear_attention(q, k, v, starts, sums)[0]

        def stock(packing: Packing, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return peers.stock_linear_attention(peers.linear_inputs(q, k, v, packing.starts), packing).view_as(q)

        def tuned(packing: Packing, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            inputs = peers.linear_inputs(q, k, v, packing.starts)
            return peers.linear_output(inputs, *peers.linear_sums(inputs, packing)).view_as(q).to(q.dtype)

        for layout, packing in self._layouts():
            forms = {"fla-core": stock, "fla-core, tuned": tuned} if self.job.is_gpu_set else {}
            fla = {name: partial(self._compiled, form, packing) for name, form in forms.items()}
            flops = 6 * (heads + groups) * head_dim**2 * self.tokens
            yield Case(f"linear attention, {layout}", self._qkv(packing), partial(ours, packing.starts), fla, flops)

    def depth(self) -> Iterator[Case]:
        model = self.model

        def ours(kernels: Kernels) -> Side:
            return lambda q, kv: kernels.depth_attention(q, kv, model.softcap)

        def theirs(q: Tensor, kv: Tensor) -> Tensor:
            return peers.depth_attention(q, *kv.unbind(3), model.softcap)

        name = "PyTorch, compiled" if self.job.is_gpu_set else "PyTorch"
        peer = {name: partial(self._compiled, theirs)}
        for depth in (model.num_hidden_layers // 2, model.num_hidden_layers - 1):
            q = self._normal(1, self.tokens, model.num_attention_heads, model.head_dim)
            kv = self._normal(depth, 1, self.tokens, 2, model.moda.depth_kv_heads, model.head_dim)
            yield Case(f"depth attention, {depth} layers", [q, kv], ours, peer, 12 * depth * q.numel())

    def window(self) -> Iterator[Case]:
        window = self.model.window
        softcap = self.model.softcap

        def ours(packing: Packing, kernels: Kernels) -> Side:
            attention = kernels.window_attention
            with_cache = partial(F.pad, pad=(0, 0, 0, 0, window, 0))  # Ours expects a window of earlier keys.
            mask = attention.mask(first_keys(packing.position, window, window), window)
            return lambda q, k, v: attention.attend(q, with_cache(k), with_cache(v), mask, softcap)[0]

        def peer(packing: Packing, attention: softmax.Attention) -> Side:
            return partial(self._compiled(attention.attend), mask=attention.mask(packing, window), softcap=softcap)

        for layout, packing in self._layouts():
            keys = (packing.position + 1).clamp(max=window).float().mean().item()
            others = {one.name: partial(peer, packing, one) for one in softmax.choices(self.job.device, softcap)}
            flops = 12 * self.model.hidden_size * keys * self.tokens
            note = f"{keys:,.0f} keys a query"
            yield Case(f"window attention, {layout}", self._qkv(packing), partial(ours, packing), others, flops, note)

    def loss(self) -> Iterator[Case]:
        vocabulary = self.model.vocab_size
        width = self.model.hidden_size
        targets = torch.randint(vocabulary, (self.tokens,), device=self.job.device)

        def ours(kernels: Kernels) -> Side:
            return partial(kernels.loss, targets=targets, compiled=targets.is_cuda and kernels is not PORTABLE)

        def unfused(x: Tensor, weight: Tensor) -> Tensor:
            return F.cross_entropy(x @ weight.T, targets, reduction="sum")

        others = {"PyTorch": lambda: unfused}
        if self.job.is_gpu_set:
            liger = partial(peers.loss, targets=targets)
            others = {"Liger": lambda: partial(liger, tile=0), "Liger, tuned": lambda: liger}
        inputs = [self._normal(self.tokens, width), self._normal(vocabulary, width) * width**-0.5]
        yield Case("head and loss", inputs, ours, others, 6 * self.tokens * vocabulary * width)


def _passes(side: Side, inputs: list[Tensor], cotangent: Tensor) -> list[Tensor]:
    out = side(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, cotangent)]


def _rows(job: Job, case: Case, dtype: torch.dtype) -> Iterator[Row]:
    inputs = [x.requires_grad_() for x in case.inputs]
    inputs_fp32 = [x.detach().float().requires_grad_() for x in case.inputs]
    out = case.ours(PORTABLE)(*inputs_fp32)
    cotangent = torch.randn_like(out).to(dtype) if out.ndim else torch.full_like(out, 2.0**-10)
    expected = [out.detach(), *torch.autograd.grad(out, inputs_fp32, cotangent.float())]
    # Both passes read the inputs, and one writes their gradients. The output is written, and its gradient is read.
    traffic = 3 * sum(x.nbytes for x in inputs) + 2 * cotangent.nbytes
    row = Row(case.what, "", flops=case.flops, traffic=traffic, tolerance=TOLERANCE[dtype], note=case.note)
    kernels = triton_kernels() if job.is_gpu_set else numba_kernels()
    sides = {"longcarry": partial(case.ours, kernels)} | case.peers
    for name, make in sides.items():
        try:
            call = partial(_passes, make(), inputs, cotangent)
            error = max(map(relative_error, call(), expected))
            memory = memory_of(call, job)
            seconds = seconds_of(call, job)
            yield row._replace(side=name, seconds=seconds, memory=memory, error=error, is_peer=name in case.peers)
        except Exception as failure:
            yield Row(case.what, name, failure=explain(failure))


def compare(job: Job, operation: str) -> Iterator[Row]:
    keep_freed_memory()
    prepare(job)
    torch.manual_seed(0)
    cases = Cases(job)
    for case in getattr(cases, operation)():
        yield from _rows(job, case, cases.dtype)
