"""The model and its optimizer under DeepSpeed, behind one interface for every ZeRO stage."""

import gc
import io
import math
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Any

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed import utils as zero
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.parameter_offload import ensure_zero_ordered_dict
from torch import Tensor, nn

from longcarry.configs.schema import Config
from longcarry.data.loader.batches import MicroBatch, pack
from longcarry.launch.engine.accumulation import add_gradients_directly
from longcarry.launch.engine.settings import DTYPES, deepspeed_config, sums_locally
from longcarry.launch.optim.optimizer import (
    DIRECTION,
    GROUPS,
    MOMENTS,
    MOMENTUM,
    Optimizer,
    learns,
    orthogonalised,
    takes_muon,
)
from longcarry.launch.runtime.fp8 import use_fp8
from longcarry.launch.runtime.ranks import Ranks
from longcarry.launch.trainer import carry
from longcarry.model.block import Block, Execution, parameter
from longcarry.model.decoder import Decoder, Output
from longcarry.model.state import State

ALIGNMENT = 16  # bytes: the widest load of a GPU kernel


def resemble_zero_3(model: nn.Module) -> None:
    """Give a model without an engine the containers in which ZeRO-3 keeps weights, as compiled code is tied to them."""
    for module in model.modules():
        ensure_zero_ordered_dict(module)


class Engine:
    """It has no meaningful weights until `begin`. DeepSpeed cannot thaw a weight, so each stage needs a new one."""

    def __init__(self, config: Config, execution: Execution, rows: int, ranks: Ranks, frozen: bool = False) -> None:
        self.config, self.rows, self.ranks, self.frozen = config, rows, ranks, frozen
        self.dtype = DTYPES[config.train.precision]
        settings = deepspeed_config(config, rows)
        partitioned = config.train.zero == 3
        self._has_one_stream = partitioned and not settings["zero_optimization"]["overlap_comm"]
        with deepspeed.zero.Init(config_dict_or_path=settings) if partitioned else nullcontext():
            self.model = Decoder(config.model, execution)
            self.parameters = dict(self.model.named_parameters())
            self.shapes = {name: getattr(weight, "ds_shape", weight.shape) for name, weight in self.parameters.items()}
            spacers = self._add_spacers()
        if config.train.fp8:
            use_fp8(self.model, ranks.device)
        if partitioned:
            zero.set_z3_leaf_modules(self.model, [Block])
        for name, weight in self.parameters.items():
            weight.requires_grad_(learns(name, frozen))

        self._optimizer = Optimizer(config.optimizer, self.parameters, self.shapes, spacers, self._orthogonalise)
        self.sums_locally = sums_locally(config)
        chatter = redirect_stdout(sys.stdout if config.log.deepspeed else io.StringIO())  # in bf16 it prints its memory
        # Under autograd, that optimizer's flat buffers would tie each weight to this stream, which no graph records.
        with chatter, torch.set_grad_enabled(not self.sums_locally):
            self._deepspeed, *_ = deepspeed.initialize(model=self.model, optimizer=self._optimizer, config=settings)
        self._optimizer.allocate()
        self._hooks = add_gradients_directly(self._deepspeed.optimizer) if self.sums_locally else []
        self.updates = dict.fromkeys(GROUPS, 0)  # the steps that were not skipped
        self._frozen: dict[str, Tensor] = {}  # this rank's share, in fp32: DeepSpeed keeps only their working copies

    def _add_spacers(self) -> dict[str, nn.Parameter]:
        """Unused parameters, by the name of the one that each follows in ZeRO's flat buffers.

        They keep every weight aligned. Compiled code takes that for granted without a check, and all layers, and all
        runs on a node, share that code. DeepSpeed's `parameter_alignment` covers neither ZeRO-1 in bf16 nor ZeRO-3.
        """
        unit = ALIGNMENT // self.dtype.itemsize
        gaps = {name: -math.prod(shape) % unit for name, shape in self.shapes.items() if learns(name, self.frozen)}
        spacers = {name: parameter(gap) for name, gap in gaps.items() if gap}
        self.model.add_module("spacers", nn.ParameterList(spacers.values()))
        return spacers

    def zero_state(self) -> State:
        return State.zeros(self.config.model, self.rows, self.dtype, self.ranks.device)

    def forward(self, batch: MicroBatch, state: State, **options: bool) -> Output:
        """`options` are those of `Decoder.forward`."""
        tokens, starts, targets = map(self.ranks.upload, batch)
        return self.call(tokens, starts, state, targets, **options)

    def call(self, *inputs: Any, **options: bool) -> Output:
        """As `Decoder.forward`. Under ZeRO-3, all ranks must call it together."""
        self.ranks.watchdog.beat()
        with self._without_waits():
            return self._deepspeed(*inputs, **options)

    def backward(self, loss: Tensor) -> None:
        """Add this loss's gradient to the step's, which is the sum over all calls on all ranks."""
        with self._without_waits():
            self._deepspeed.backward(loss * self.ranks.size, scale_wrt_gas=False)  # DeepSpeed takes the ranks' mean

    @contextmanager
    def _without_waits(self) -> Iterator[None]:
        """ZeRO-3 waits for its streams after each backward pass, and on one rank at each layer.

        Unless it overlaps its collectives, those are all the one stream that computes, whose order is enough.
        """
        accelerator = get_accelerator()
        if self._has_one_stream:
            accelerator.resolves_data_dependency = lambda: True
        try:
            yield
        finally:
            vars(accelerator).pop("resolves_data_dependency", None)

    def gradient_of(self, leaf: Tensor) -> Tensor:
        """Of the loss that `backward` was given, by a tensor that is not a parameter."""
        assert leaf.grad is not None
        return leaf.grad / self.ranks.size

    def local_gradients(self) -> list[Tensor]:
        """Each weight's sum so far in this step, on this rank. Only where the engine `sums_locally`."""
        return [total for group in self._deepspeed.optimizer.fp32_groups_gradients for total in group]

    def step(self, rates: Mapping[str, float]) -> float:
        """Clip and update. Returns the gradient's norm; if that is not finite, no rank has changed anything."""
        for group in self._optimizer.param_groups:
            group.update(lr=rates[group["group"]], updates=self.updates[group["group"]])
        if self._has_one_stream:
            get_accelerator().synchronize()  # under offload, the host is about to read what the passes sent it
        self._deepspeed.step()
        if not self._deepspeed.was_step_applied():
            return math.nan
        self.updates |= {group["group"]: group["updates"] + 1 for group in self._optimizer.param_groups}
        return float(self._deepspeed.get_global_grad_norm())

    def _orthogonalise(self, names: list[str]) -> None:
        """In rounds of one matrix a rank."""
        for first in range(0, len(names), self.ranks.size):
            turn = list(enumerate(names[first : first + self.ranks.size]))
            for owner, name in turn:
                direction = self.get(name, DIRECTION)
                if owner == self.ranks.rank:
                    kept = direction.to(self.dtype)
            mine = orthogonalised(kept) if self.ranks.rank < len(turn) else None
            for owner, name in turn:
                self.put(name, DIRECTION, self.ranks.broadcast(owner, mine, self.shapes[name], self.dtype))

    def begin(
        self, weight_of: Callable[[str, Sequence[int]], Tensor], updates: Mapping[str, int] | None = None
    ) -> None:
        """Set each weight from its name and shape, then rehearse. That copies the fp32 weights to the working ones,
        and compiles every graph and meets any lack of memory before the run has cost anything."""
        for name, shape in self.shapes.items():
            self.put(name, "weight", weight_of(name, shape))
        self.dry_step()
        if self.config.evaluates:
            with torch.no_grad():
                self.forward(self.filler(), self.zero_state(), by_token=True)
        self.updates = {group: updates[group] if updates and count else 0 for group, count in self.updates.items()}

    def dry_step(self) -> None:
        """A step on filler at a rate of 0, with each kind of pass that the run's steps have. It changes no weight."""
        chunks = [self.filler() for _ in range(min(2, self.config.data.chunks_per_step))]
        carry.PROCEDURES[self.config.train.carry](self, chunks, self.zero_state(), carry.summed_loss)
        if self.step(dict.fromkeys(GROUPS, 0.0)) != 0:
            raise RuntimeError("a batch with no targets gave a gradient")

    def close(self) -> None:
        """Free the device for the next stage's engine."""
        for hook in self._hooks:
            hook.remove()
        self._deepspeed.destroy()
        vars(self).clear()
        gc.collect()

    def discard_gradients(self) -> None:
        """Have the next `step` drop the gradient. A NaN is the one way to do that which every ZeRO stage knows."""
        self.backward(self.filler_loss() * math.nan)

    def filler_loss(self) -> Tensor:
        return carry.summed_loss(self.forward(self.filler(), self.zero_state()))

    def filler(self) -> MicroBatch:
        return pack([], self.rows, self.config.data.chunk)

    def moments_of(self, name: str) -> tuple[str, ...]:
        if not self.parameters[name].requires_grad:
            return ()
        return (MOMENTUM,) if takes_muon(self.config.optimizer, name, self.shapes[name]) else MOMENTS

    def _keeper(self, name: str) -> int:
        return zlib.crc32(name.encode()) % self.ranks.size

    def get(self, name: str, slot: str) -> Tensor:
        """A parameter's fp32 "weight" or one of its `MOMENTS`, whole. All ranks must call it together."""
        self.ranks.watchdog.beat()
        if not self.parameters[name].requires_grad:
            return self.ranks.broadcast(self._keeper(name), self._frozen.get(name), self.shapes[name], torch.float32)
        if slot == "weight":
            return zero.safe_get_full_fp32_param(self.parameters[name])
        return zero.safe_get_full_optimizer_state(self.parameters[name], slot)

    def put(self, name: str, slot: str, value: Tensor) -> None:
        """Keep this rank's part of a whole tensor. Moments must come after `begin`, whose step decays them."""
        self.ranks.watchdog.beat()
        weight: Any = self.parameters[name]
        if not weight.requires_grad:
            with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
                weight.data.copy_(value)
            if self._keeper(name) == self.ranks.rank:
                self._frozen[name] = value.clone()  # not a map of a checkpoint that may soon be deleted
            return
        set_weight, set_moment = zero.safe_set_full_fp32_param, zero.safe_set_full_optimizer_state
        if self.config.train.zero == 3:
            # The full setters fail on a parameter that does not divide by the ranks.
            set_weight, set_moment = zero.safe_set_local_fp32_param, zero.safe_set_local_optimizer_state
            size = weight.ds_tensor.numel()
            part = value.flatten()[self.ranks.rank * size :][:size]
            value = F.pad(part, (0, size - len(part)))
        if slot == "weight":
            set_weight(weight, value)
        else:
            set_moment(weight, value, slot)
