"""The model and its optimizer under DeepSpeed, behind one interface for every ZeRO stage."""

import gc
import io
import math
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from typing import Any

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed import utils as zero
from torch import Tensor

from longcarry.configs.schema import Config
from longcarry.data.batches import MicroBatch, pack
from longcarry.launch.trainer.fp8 import use_fp8
from longcarry.launch.trainer.optimizer import (
    DIRECTION,
    GROUPS,
    MOMENTS,
    MOMENTUM,
    Optimizer,
    group_of,
    orthogonalised,
    takes_muon,
)
from longcarry.launch.trainer.ranks import Ranks
from longcarry.launch.trainer.settings import DTYPES, deepspeed_config
from longcarry.model.block import Block, Execution
from longcarry.model.decoder import Decoder, Output
from longcarry.model.state import State


class Engine:
    """It has no meaningful weights until `begin`. DeepSpeed cannot thaw a weight, so each stage needs a new one."""

    def __init__(self, config: Config, execution: Execution, rows: int, ranks: Ranks, frozen: bool = False) -> None:
        self.config, self.rows, self.ranks, self.frozen = config, rows, ranks, frozen
        self.dtype = DTYPES[config.train.precision]
        settings = deepspeed_config(config, rows)
        partitioned = config.train.zero == 3
        with deepspeed.zero.Init(config_dict_or_path=settings) if partitioned else nullcontext():
            self.model = Decoder(config.model, execution)
        if config.train.fp8:
            use_fp8(self.model, ranks.device)
        if partitioned:
            zero.set_z3_leaf_modules(self.model, [Block])
        self.parameters = dict(self.model.named_parameters())
        for name, weight in self.parameters.items():
            weight.requires_grad_(not frozen or group_of(name) != "backbone")
        self.shapes = {name: getattr(weight, "ds_shape", weight.shape) for name, weight in self.parameters.items()}

        self._optimizer = Optimizer(config.optimizer, self.parameters, self.shapes, self._orthogonalise)
        with redirect_stdout(sys.stdout if config.log.deepspeed else io.StringIO()):  # in bf16 it prints its memory
            self._deepspeed, *_ = deepspeed.initialize(model=self.model, optimizer=self._optimizer, config=settings)
        self._optimizer.allocate()
        self.updates = dict.fromkeys(GROUPS, 0)  # the steps that were not skipped
        self._frozen: dict[str, Tensor] = {}  # this rank's share, in fp32: DeepSpeed keeps only their working copies

    def zero_state(self) -> State:
        return State.zeros(self.config.model, self.rows, self.dtype, self.ranks.device)

    def forward(self, batch: MicroBatch, state: State, **options: bool) -> Output:
        """`options` are those of `Decoder.forward`."""
        tokens, starts, targets = map(self.ranks.upload, batch)
        return self.call(tokens, starts, state, targets, **options)

    def call(self, *inputs: Any, **options: bool) -> Output:
        """As `Decoder.forward`. Under ZeRO-3, all ranks must call it together."""
        self.ranks.watch.beat()
        return self._deepspeed(*inputs, **options)

    @torch.no_grad()
    def advance(self, batch: MicroBatch, state: State) -> State:
        return self.forward(batch, state, with_head=False).state

    def backward(self, loss: Tensor) -> None:
        """Add this loss's gradient to the step's, which is the sum over all calls on all ranks."""
        self._deepspeed.backward(loss * self.ranks.size, scale_wrt_gas=False)  # DeepSpeed takes the mean over ranks

    def gradient_of(self, leaf: Tensor) -> Tensor:
        """Of the loss that `backward` was given, by a tensor that is not a parameter."""
        assert leaf.grad is not None
        return leaf.grad / self.ranks.size

    def step(self, rates: Mapping[str, float]) -> float:
        """Clip and update. Returns the gradient's norm; if that is not finite, no rank has changed anything."""
        for group in self._optimizer.param_groups:
            group.update(lr=rates[group["group"]], updates=self.updates[group["group"]])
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
        and meets any lack of memory before the run has cost anything."""
        for name, shape in self.shapes.items():
            self.put(name, "weight", weight_of(name, shape))
        self.rehearse()
        self.updates = {group: updates[group] if updates and learns else 0 for group, learns in self.updates.items()}

    def rehearse(self) -> None:
        """A step on filler at a rate of 0. It changes no weight."""
        self.backward(self.filler_loss())
        if self.step(dict.fromkeys(GROUPS, 0.0)) != 0:
            raise RuntimeError("a batch with no targets gave a gradient")

    def close(self) -> None:
        """Free the device for the next stage's engine."""
        self._deepspeed.destroy()
        vars(self).clear()
        gc.collect()

    def spoil(self) -> None:
        """Have the next `step` drop the gradient. A NaN is the one way to do that which every ZeRO stage knows."""
        self.backward(self.filler_loss() * math.nan)

    def filler_loss(self) -> Tensor:
        loss = self.forward(pack([], self.rows, self.config.data.chunk), self.zero_state()).loss
        assert loss is not None
        return loss

    def moments_of(self, name: str) -> tuple[str, ...]:
        if not self.parameters[name].requires_grad:
            return ()
        return (MOMENTUM,) if takes_muon(self.config.optimizer, name, self.shapes[name]) else MOMENTS

    def _keeper(self, name: str) -> int:
        return zlib.crc32(name.encode()) % self.ranks.size

    def get(self, name: str, slot: str) -> Tensor:
        """A parameter's fp32 "weight" or one of its `MOMENTS`, whole. All ranks must call it together."""
        self.ranks.watch.beat()
        if not self.parameters[name].requires_grad:
            return self.ranks.broadcast(self._keeper(name), self._frozen.get(name), self.shapes[name], torch.float32)
        if slot == "weight":
            return zero.safe_get_full_fp32_param(self.parameters[name])
        return zero.safe_get_full_optimizer_state(self.parameters[name], slot)

    def put(self, name: str, slot: str, value: Tensor) -> None:
        """Keep this rank's part of a whole tensor. Moments must come after `begin`, whose step decays them."""
        self.ranks.watch.beat()
        parameter: Any = self.parameters[name]
        if not parameter.requires_grad:
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                parameter.data.copy_(value)
            if self._keeper(name) == self.ranks.rank:
                self._frozen[name] = value.clone()  # not a map of a checkpoint that may soon be deleted
            return
        set_weight, set_moment = zero.safe_set_full_fp32_param, zero.safe_set_full_optimizer_state
        if self.config.train.zero == 3:
            # The full setters fail on a parameter that does not divide by the ranks.
            set_weight, set_moment = zero.safe_set_local_fp32_param, zero.safe_set_local_optimizer_state
            size = parameter.ds_tensor.numel()
            part = value.flatten()[self.ranks.rank * size :][:size]
            value = F.pad(part, (0, size - len(part)))
        if slot == "weight":
            set_weight(parameter, value)
        else:
            set_moment(parameter, value, slot)
