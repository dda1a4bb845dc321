"""The model and its optimizer under DeepSpeed, behind one interface for every ZeRO stage."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed import utils as zero
from torch import Tensor

from longcarry.configs.schema import Config
from longcarry.data.batches import MicroBatch, pack
from longcarry.launch.trainer.ranks import Ranks
from longcarry.launch.trainer.settings import DTYPES, deepspeed_config
from longcarry.model.block import Block, Execution
from longcarry.model.decoder import Decoder, Output
from longcarry.model.state import State

MOMENTS = ("exp_avg", "exp_avg_sq")


class Engine:
    """It has no meaningful weights until `begin`."""

    def __init__(self, config: Config, execution: Execution, rows: int, ranks: Ranks) -> None:
        self.config, self.rows, self.ranks = config, rows, ranks
        self.dtype = DTYPES[config.train.precision]
        settings = deepspeed_config(config, rows)
        partitioned = config.train.zero == 3
        with deepspeed.zero.Init(config_dict_or_path=settings) if partitioned else nullcontext():
            self.model = Decoder(config.model, execution)
        if partitioned:
            zero.set_z3_leaf_modules(self.model, [Block])
        self.parameters = dict(self.model.named_parameters())
        self.shapes = {name: getattr(weight, "ds_shape", weight.shape) for name, weight in self.parameters.items()}

        # Norms, biases, lambda and the MoDA strengths are exactly the vectors.
        matrices = [self.parameters[name] for name, shape in self.shapes.items() if len(shape) > 1]
        vectors = [self.parameters[name] for name, shape in self.shapes.items() if len(shape) == 1]
        adamw = config.optimizer
        groups: list[dict[str, Any]] = [{"params": matrices, "weight_decay": adamw.weight_decay}, {"params": vectors}]
        self._adamw = torch.optim.AdamW(groups, adamw.lr, adamw.betas, adamw.eps, weight_decay=0.0, fused=True)
        self._deepspeed, *_ = deepspeed.initialize(model=self.model, optimizer=self._adamw, config=settings)
        # ZeRO 1 and 2 link their accessors to the moments after stepping the first group, and would miss the second.
        for flat in (flat for group in self._adamw.param_groups for flat in group["params"]):
            moments = {slot: torch.zeros_like(flat) for slot in MOMENTS}
            self._adamw.state[flat] = {"step": flat.new_zeros(()), **moments}
        self.updates = 0  # the steps that were not skipped

    def zero_state(self) -> State:
        return State.zeros(self.config.model, self.rows, self.dtype, self.ranks.device)

    def forward(self, batch: MicroBatch, state: State, with_head: bool = True) -> Output:
        self.ranks.watch.beat()
        tokens, starts, targets = (self._to_device(torch.from_numpy(array)) for array in batch)
        if self.config.train.carry == "none":
            starts = F.pad(starts[:, 1:], (1, 0), value=True)
        return self._deepspeed(tokens, starts, state, targets, with_head)

    @torch.no_grad()
    def advance(self, batch: MicroBatch, state: State) -> State:
        return self.forward(batch, state, with_head=False).state

    def _to_device(self, tensor: Tensor) -> Tensor:
        """Through pinned memory, so that the host does not wait for the work that is already queued."""
        pinned = tensor.pin_memory() if self.ranks.device.type == "cuda" else tensor
        return pinned.to(self.ranks.device, non_blocking=True)

    def backward(self, loss: Tensor) -> None:
        """Add this loss's gradient to the step's, which is the sum over all calls on all ranks."""
        self._deepspeed.backward(loss * self.ranks.size, scale_wrt_gas=False)  # DeepSpeed takes the mean over ranks

    def gradient_of(self, leaf: Tensor) -> Tensor:
        """Of the loss that `backward` was given, by a tensor that is not a parameter."""
        assert leaf.grad is not None
        return leaf.grad / self.ranks.size

    def step(self, lr: float) -> float:
        """Clip and update. Returns the gradient's norm; if that is not finite, no rank has changed anything."""
        for group in self._adamw.param_groups:
            group["lr"] = lr
        self._deepspeed.step()
        if not self._deepspeed.was_step_applied():
            return math.nan
        self.updates += 1
        return float(self._deepspeed.get_global_grad_norm())

    def begin(self, weight_of: Callable[[str, Sequence[int]], Tensor], updates: int = 0) -> None:
        """Set each weight from its name and shape, then take a step on filler at a rate of 0. That changes no weight,
        copies the fp32 weights to the working ones, and meets any lack of memory before the run has cost anything."""
        for name, shape in self.shapes.items():
            self.put(name, "weight", weight_of(name, shape))
        self.backward(self._filler_loss())
        if self.step(0.0) != 0:
            raise RuntimeError("a batch with no targets gave a gradient")
        self.updates = updates
        for state in self._adamw.state.values():
            state["step"].fill_(updates)

    def spoil(self) -> None:
        """Have the next `step` drop the gradient. A NaN is the one way to do that which every ZeRO stage knows."""
        self.backward(self._filler_loss() * math.nan)

    def _filler_loss(self) -> Tensor:
        loss = self.forward(pack([], self.rows, self.config.data.chunk), self.zero_state()).loss
        assert loss is not None
        return loss

    def get(self, name: str, slot: str) -> Tensor:
        """A parameter's fp32 "weight" or one of its `MOMENTS`, whole. All ranks must call it together."""
        self.ranks.watch.beat()
        if slot == "weight":
            return zero.safe_get_full_fp32_param(self.parameters[name])
        return zero.safe_get_full_optimizer_state(self.parameters[name], slot)

    def put(self, name: str, slot: str, value: Tensor) -> None:
        """Keep this rank's part of a whole tensor. Moments must come after `begin`, whose step decays them."""
        self.ranks.watch.beat()
        parameter: Any = self.parameters[name]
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
