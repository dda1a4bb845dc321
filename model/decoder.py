"""The Qwen2 decoder, with the memories that its config asks for."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longcarry.configs.schema import ModelConfig
from longcarry.kernels.common.compiling import compiled_if
from longcarry.model.block import Execution, Statistics, accum_dtype_of, parameter
from longcarry.model.claims import claims_of, require_claimed
from longcarry.model.head import Head, Predict, Prediction, logits_or_loss
from longcarry.model.layer import Layer, Norm
from longcarry.model.memories import injected_memories_of
from longcarry.model.moda import SUMS
from longcarry.model.positions import Positions, locate, relay_position
from longcarry.model.ring import Ring
from longcarry.model.state import LayerState, State


class Output(NamedTuple):
    logits: Tensor | None  # [B, T, vocab_size]; None when targets were given
    loss: Tensor | None  # summed over the unmasked targets
    state: State
    statistics: Statistics


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.weight = parameter(vocab_size, width)

    def forward(self, tokens: Tensor) -> Tensor:
        # A CPU would sum a frequent token's gradient in bf16. A GPU sums it in fp32 as it is.
        dtype = accum_dtype_of(self.weight.dtype) if tokens.is_cpu else self.weight.dtype
        return F.embedding(tokens, self.weight.to(dtype)).to(self.weight.dtype)


class Decoder(nn.Module):
    """It is built without meaningful weights: see `model.weights.initialise`."""

    def __init__(self, config: ModelConfig, execution: Execution | None = None) -> None:
        super().__init__()
        self.config = config
        self.execution = execution or Execution()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList()
        for index in range(config.num_hidden_layers):
            self.layers.append(Layer(config, self.execution, with_depth=config.has_depth_path and index > 0))
        self._injected = injected_memories_of(config)
        self.injectors = nn.ModuleDict()
        for memory in self._injected:
            for index in memory.layers():
                self.injectors[memory.injector_key(index)] = memory.build(self.execution)
        self.norm = Norm(config, self.execution.kernels)
        if config.tie_word_embeddings:
            self.lm_head = Head(self.embed_tokens.weight, self.execution)
        else:
            self.lm_head = Head(parameter(config.vocab_size, config.hidden_size), self.execution)
        require_claimed(self, config)
        claims = claims_of(config)
        for name, weight in self.named_parameters():
            weight.requires_grad_(claims[name].weight.learns)

    def forward(
        self,
        tokens: Tensor,
        starts: Tensor,
        state: State,
        targets: Tensor | None = None,
        predict: Predict | None = logits_or_loss,
        resets: Tensor | None = None,
        ring: Ring | None = None,
    ) -> Output:
        """One chunk. `tokens`, `starts`, `targets` and `resets` are [B, T], and a negative target is masked.

        `predict` is one of the functions in `model.head`, or None where only the state is wanted.
        The memories clear their state at `resets`, which are the `starts` unless they are given.
        In a `ring`, the tokens are this rank's piece of a round, and only the first rank's state counts.
        """
        x = self.embed_tokens(tokens)
        if self.training and torch.is_grad_enabled():
            x.requires_grad_()  # even under a frozen embedding, since by x's gradient ZeRO-3 knows that a block is done
        positions, next_position = self._locate(starts, state.position, x.dtype, ring)
        if resets is not None:
            positions = positions._replace(resets=resets)

        # The depth path attends to the normalised outputs of all earlier layers.
        kept_outputs = len(self.layers) - 1 if self.config.has_depth_path else 0
        outputs = x.new_empty(kept_outputs, *x.shape)
        store = compiled_if(self.execution.compiled, _store_normalised)
        next_layers = []
        statistics: Statistics = {}
        for index, layer_state in enumerate(state.layers):
            # `.data` hides from autograd that later layers write to the buffer. They never touch this part of it.
            earlier = outputs[:index].data if index and kept_outputs else None
            x, layer_state = self._layer(index, x, positions, layer_state, earlier, statistics)
            x, layer_state = self._injectors(index, x, positions, layer_state, statistics)
            if index < kept_outputs:
                store(outputs[index].data, x.detach(), self.config.rms_norm_eps)
            next_layers.append(layer_state)
        next_state = State(next_position, tuple(next_layers))
        statistics["attended_keys"] = (positions.position + 1).clamp(max=self.config.window).float().mean(1)

        prediction = self.lm_head(self.norm(x), targets, predict) if predict else Prediction()
        return Output(prediction.logits, prediction.loss, next_state, statistics)

    def _locate(
        self, starts: Tensor, carried: Tensor, dtype: torch.dtype, ring: Ring | None
    ) -> tuple[Positions, Tensor]:
        """The chunk's positions, and the count of tokens to carry on."""
        kernels = self.execution.kernels
        if ring is None:
            positions = locate(starts, carried, self.config, kernels, dtype)
            return positions, positions.position[:, -1] + 1
        relayed = relay_position(ring, starts, carried)
        positions = locate(starts, relayed.entering, self.config, kernels, dtype)
        return positions._replace(ring=ring), relayed.carried

    def _layer(
        self,
        index: int,
        x: Tensor,
        positions: Positions,
        state: LayerState,
        earlier: Tensor | None,
        statistics: Statistics,
    ) -> tuple[Tensor, LayerState]:
        """Runs one layer, and adds what it measures to `statistics`."""
        x, cache, sums, measured = self.layers[index](x, positions, state.cache, state.memories.get(SUMS), earlier)
        statistics |= _labelled(measured, "moda", index)
        memories = state.memories if sums is None else state.memories | {SUMS: sums}
        return x, LayerState.of(cache, memories)

    def _injectors(
        self, index: int, x: Tensor, positions: Positions, state: LayerState, statistics: Statistics
    ) -> tuple[Tensor, LayerState]:
        """Runs the injectors that follow one layer, and adds what they measure to `statistics`."""
        memories = state.memories
        for memory in self._injected:
            if index not in memory.layers():
                continue
            before = {name: memories[memory.state_key(name)] for name in memory.state_shapes()}
            injector = self.injectors[memory.injector_key(index)]
            x, after, measured = injector(x, positions.resets, before, positions.ring)
            memories |= {memory.state_key(name): tensor for name, tensor in after.items()}
            statistics |= _labelled(measured, memory.name, index)
        return x, LayerState.of(state.cache, memories)


def _store_normalised(out: Tensor, x: Tensor, eps: float) -> None:
    out.copy_(F.rms_norm(x, x.shape[-1:], eps=eps))


def _labelled(measured: Statistics, memory: str, layer: int) -> Statistics:
    return {f"{memory}/{name}/{layer}": value for name, value in measured.items()}
