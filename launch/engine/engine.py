"""The model and its optimizer under DeepSpeed, behind one interface for every ZeRO stage."""

import gc
import io
import math
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from typing import Any

import deepspeed
import numpy as np
import torch
from deepspeed import utils as zero
from deepspeed.runtime.zero.parameter_offload import ensure_zero_ordered_dict
from torch import Tensor, nn

from longcarry.configs.schema import Config
from longcarry.data.loader.batches import MicroBatch
from longcarry.data.loader.split import split_of
from longcarry.launch.engine.gradient_sums import GradientSums
from longcarry.launch.engine.rings import join_ring
from longcarry.launch.engine.settings import deepspeed_config, sums_locally
from longcarry.launch.engine.update import update_in_place
from longcarry.launch.engine.zero3 import Zero3, without_waits
from longcarry.launch.optim.optimizer import BUCKETS, GROUPS, MOMENTS, MOMENTUM, Optimizer, takes_muon
from longcarry.launch.optim.partition import slices
from longcarry.launch.runtime.precision import DTYPES
from longcarry.launch.runtime.ranks import Ranks
from longcarry.model.block import Block, Execution, parameter
from longcarry.model.claims import claims_of
from longcarry.model.decoder import Decoder, Output
from longcarry.model.state import State

ALIGNMENT = 16  # bytes: the widest load of a GPU kernel


def resemble_zero_3(model: nn.Module) -> None:
    """Give a model without an engine the containers in which ZeRO-3 keeps weights, as compiled code is tied to them."""
    for module in model.modules():
        ensure_zero_ordered_dict(module)


@contextmanager
def _quick_collections() -> Iterator[None]:
    """Hide all present objects from the garbage collector, which DeepSpeed runs twice for each flat buffer it makes."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def _made_on(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Make new tensors where and as they will be used, or each rank would need the whole model in the host's memory."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with device:
            yield
    finally:
        torch.set_default_dtype(usual)


class Engine:
    """Forward, backward and update, and access to whole weights and moments, however ZeRO has partitioned them.

    A new engine has no meaningful weights; `trainer.dry_step.start_engine` sets them. DeepSpeed cannot unfreeze a
    weight, so each stage of training needs an engine of its own.
    """

    def __init__(self, config: Config, execution: Execution, rows: int, ranks: Ranks, frozen: bool = False) -> None:
        """`rows` is the micro-batch size. With `frozen`, the backbone does not learn."""
        self.config = config
        self.rows = rows
        self.ranks = ranks
        self.frozen = frozen
        self.split = split_of(config, ranks.rank, ranks.size)
        self.ring = join_ring(config, ranks)
        self.dtype = DTYPES[config.train.precision]
        self._claims = claims_of(config.model)
        self.sums_locally = sums_locally(config)
        self.updates = dict.fromkeys(GROUPS, 0)  # for each group of weights, the steps that were not skipped
        # DeepSpeed keeps only a working copy of a frozen weight, so one rank keeps its fp32 value here.
        self.frozen_weights: dict[str, Tensor] = {}

        settings = deepspeed_config(config, rows)
        is_zero_3 = config.train.zero_stage == 3
        with deepspeed.zero.Init(config_dict_or_path=settings) if is_zero_3 else _made_on(ranks.device, self.dtype):
            self.model = Decoder(config.model, execution)
            self.parameters = dict(self.model.named_parameters())
            self.shapes = {name: getattr(weight, "ds_shape", weight.shape) for name, weight in self.parameters.items()}
            spacers = self._add_spacers()
        if is_zero_3:
            zero.set_z3_leaf_modules(self.model, [Block])
        for name, weight in self.parameters.items():
            weight.requires_grad_(self._claims[name].learns(frozen))

        buckets = BUCKETS if self.sums_locally and ranks.size > 1 else 1
        self._optimizer = Optimizer(config, self.parameters, self.shapes, spacers, ranks, buckets)
        self._deepspeed = self._initialize_deepspeed(settings)
        self._optimizer.allocate()
        self._zero_3 = Zero3(config, self._deepspeed.optimizer, ranks) if is_zero_3 else None
        self._sums: GradientSums | None = None
        if self.sums_locally:
            self._sums = GradientSums(self._deepspeed.optimizer, spacers.values(), ranks)
            update_in_place(self._deepspeed, self._sums, ranks)

    def _add_spacers(self) -> dict[str, nn.Parameter]:
        """Add unused parameters that pad ZeRO's flat buffers. Returns them by the name of the weight that each follows.

        They keep every weight aligned. Compiled code takes that for granted without a check, and all layers, and all
        runs on a node, share that code. DeepSpeed's `parameter_alignment` covers neither ZeRO-1 in bf16 nor ZeRO-3.
        """
        unit = ALIGNMENT // self.dtype.itemsize
        learning = [name for name in self.shapes if self._claims[name].learns(self.frozen)]
        gaps = {name: -math.prod(self.shapes[name]) % unit for name in learning}
        spacers = {name: parameter(gap) for name, gap in gaps.items() if gap}
        self.model.add_module("spacers", nn.ParameterList(spacers.values()))
        return spacers

    def _initialize_deepspeed(self, settings: dict[str, Any]) -> Any:
        # In bf16, DeepSpeed prints its memory use whatever the log level.
        output = sys.stdout if self.config.log.deepspeed else io.StringIO()
        # With autograd on, the bf16 optimizer's flat buffers would tie each weight to the current CUDA stream,
        # and a CUDA graph records on another.
        with redirect_stdout(output), torch.set_grad_enabled(not self.sums_locally), _quick_collections():
            engine, *_ = deepspeed.initialize(model=self.model, optimizer=self._optimizer, config=settings)
        return engine

    def close(self) -> None:
        """Free the device's memory for the next engine, even while something still refers to this one."""
        if self._sums:
            self._sums.close()
        if self._zero_3:
            self._zero_3.close()
            self._zero_3 = None
        self._deepspeed.destroy()
        del self._sums, self._deepspeed, self._optimizer, self.frozen_weights, self.model, self.parameters
        gc.collect()  # DeepSpeed's objects refer to each other

    def zero_state(self) -> State:
        """The carried state of a micro-batch that has read nothing yet."""
        return State.zeros(self.config.model, self.rows, self.dtype, self.ranks.device)

    def forward(self, batch: MicroBatch, state: State, **options: Any) -> Output:
        """A pass of training. In a ring, `batch` is this rank's piece of a round."""
        return self.forward_alone(batch, state, ring=self.ring, **options)

    def forward_alone(self, batch: MicroBatch, state: State, **options: Any) -> Output:
        """A pass over lanes that this rank shares with no other. `options` are those of `Decoder.forward`."""
        tokens, starts, targets = map(self.ranks.upload, batch)
        return self.call(tokens, starts, state, targets, **options)

    def call(self, *inputs: Any, **options: Any) -> Output:
        """As `Decoder.forward`. Under ZeRO-3, all ranks must call it together."""
        self.ranks.beat()
        with self._without_waits():
            return self._deepspeed(*inputs, **options)

    def backward(self, loss: Tensor) -> None:
        """Add this loss's gradient to the step's, which is the sum over all calls on all ranks."""
        if self._sums:
            self._sums.begin_pass()
        with self._without_waits():
            self._deepspeed.backward(loss * self.ranks.size, scale_wrt_gas=False)  # DeepSpeed takes the ranks' mean

    def expect_passes(self, count: int) -> None:
        """Say that the step ends after so many more backward passes, so that the last can send its gradients early."""
        if self._sums:
            self._sums.expect_passes(count)

    def end_passes(self) -> None:
        """Call it before any other collective, so that ranks agree on their order whether or not they sent early."""
        if self._sums:
            self._sums.send_all()

    def _without_waits(self) -> AbstractContextManager[None]:
        return without_waits() if self._zero_3 else nullcontext()

    def gradient_of(self, leaf: Tensor) -> Tensor:
        """The gradient of the loss that `backward` was given, with respect to a tensor that is not a parameter."""
        assert leaf.grad is not None
        return leaf.grad / self.ranks.size

    def local_gradients(self) -> list[Tensor]:
        """Each weight's gradient so far in this step, on this rank. They exist only where the engine `sums_locally`."""
        return [total for group in self._deepspeed.optimizer.fp32_groups_gradients for total in group]

    def spoil_gradients(self) -> None:
        """Where the engine `sums_locally`: put a NaN into the step's gradient, which may be on its way already."""
        assert self._sums
        self._sums.spoil()

    def step(self, rates: Mapping[str, float]) -> float:
        """Clip and update. Returns the gradient's norm; if that is not finite, no rank has changed anything."""
        for group in self._optimizer.param_groups:
            group["lr"] = rates[group["group"]]
            group["updates"] = self.updates[group["group"]]
        if self._zero_3:
            self._zero_3.before_update()
        self._deepspeed.step()
        if not self._deepspeed.was_step_applied():
            return math.nan
        for name in self._learning_groups():
            self.updates[name] += 1
        return float(self._deepspeed.get_global_grad_norm())

    def set_updates(self, updates: Mapping[str, int] | None) -> None:
        """Set the counts behind Adam's bias correction to a checkpoint's, or to 0. A frozen group's stays 0."""
        for name in self._learning_groups():
            self.updates[name] = updates[name] if updates else 0

    def _learning_groups(self) -> set[str]:
        return {group["group"] for group in self._optimizer.param_groups}

    def moments_of(self, name: str) -> tuple[str, ...]:
        """The slots of a parameter's optimizer state that a checkpoint must hold."""
        if not self.parameters[name].requires_grad:
            return ()
        return (MOMENTUM,) if takes_muon(self.config, name, self.shapes[name]) else MOMENTS

    def get(self, name: str, slot: str) -> Tensor:
        """Gather a parameter's fp32 "weight", or one of its `MOMENTS`. All ranks must call it together."""
        self.ranks.beat()
        weight = self.parameters[name]
        if not weight.requires_grad:
            value = self.frozen_weights.get(name)
            return self.ranks.broadcast(self._owner_of_frozen(name), value, self.shapes[name], torch.float32)
        if slot == "weight":
            return zero.safe_get_full_fp32_param(weight)
        return zero.safe_get_full_optimizer_state(weight, slot)

    def part_of(self, name: str, slot: str) -> tuple[Tensor, np.ndarray]:
        """This rank's values of a learning weight or of its moment, and how many values each rank holds."""
        weight = self.parameters[name]
        if self.config.train.zero_stage < 3:
            return self._optimizer.part_of(name, slot)
        held = slices(math.prod(self.shapes[name]), self.ranks.size)
        if slot == "weight":
            part = zero.safe_get_local_fp32_param(weight)
        else:
            part = zero.safe_get_local_optimizer_state(weight, slot)
        return part.detach()[: held[self.ranks.rank]], held

    def put(self, name: str, slot: str, value: Tensor) -> None:
        """The opposite of `get`: keep this rank's part of a whole tensor."""
        self.ranks.beat()
        weight = self.parameters[name]
        if self._zero_3 and slot == "weight":
            self._zero_3.before_change([weight])
        if not weight.requires_grad:
            self._put_frozen(name, value)
        elif self._zero_3:
            self._zero_3.put(weight, slot, value)
        elif slot == "weight":
            zero.safe_set_full_fp32_param(weight, value)
        else:
            zero.safe_set_full_optimizer_state(weight, value, slot)

    def _put_frozen(self, name: str, value: Tensor) -> None:
        weight = self.parameters[name]
        with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
            weight.data.copy_(value)
        if self._owner_of_frozen(name) == self.ranks.rank:
            # `value` may be mapped from a checkpoint that will soon be deleted.
            self.frozen_weights[name] = value.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)

    def _owner_of_frozen(self, name: str) -> int:
        return zlib.crc32(name.encode()) % self.ranks.size
