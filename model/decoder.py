"""The Qwen2 decoder, with DSRN and MoDA as switches. The backbone's weights have Qwen2's names."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from longcarry.configs.schema import ModelConfig
from longcarry.kernels.backends import PORTABLE, Kernels
from longcarry.kernels.loss.portable import token_scores
from longcarry.model.attention import Attention
from longcarry.model.block import Block, Execution, Statistics, parameter
from longcarry.model.dsrn import Injector
from longcarry.model.positions import Positions, locate
from longcarry.model.state import LayerState, State


class Output(NamedTuple):
    logits: Tensor | None  # [B, T, vocab_size]; None when targets were given
    loss: Tensor | None  # summed over the unmasked targets
    state: State
    statistics: Statistics


class Norm(nn.RMSNorm):
    eps: float

    def __init__(self, model: ModelConfig, kernels: Kernels) -> None:
        super().__init__(model.hidden_size, model.rms_norm_eps)
        self.kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps)


class MLP(nn.Module):
    def __init__(self, width: int, inner: int, kernels: Kernels = PORTABLE) -> None:
        super().__init__()
        self.kernels = kernels
        self.gate_proj = nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.kernels.swiglu(self.gate_proj(x), self.up_proj(x)))


class Layer(Block):
    def __init__(self, model: ModelConfig, execution: Execution, with_depth: bool) -> None:
        super().__init__(execution)
        self.input_layernorm = Norm(model, execution.kernels)
        self.self_attn = Attention(model, execution.kernels, with_depth, merged=execution.compiled)
        self.post_attention_layernorm = Norm(model, execution.kernels)
        self.mlp = MLP(model.hidden_size, model.intermediate_size, execution.kernels)

    def forward(self, x: Tensor, at: Positions, state: LayerState, sources: Tensor | None) -> Any:
        if self.execution.compiled and sources is not None:
            torch._dynamo.maybe_mark_dynamic(sources, 0)  # so that layers of every depth share one graph
        return super().forward(x, at, state, sources)

    def compute(
        self, x: Tensor, at: Positions, state: LayerState, sources: Tensor | None
    ) -> tuple[Tensor, LayerState, Statistics]:
        attended, state, statistics = self.self_attn(self.input_layernorm(x), at, state, sources)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), state, statistics


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.weight = parameter(vocab_size, width)

    def forward(self, tokens: Tensor) -> Tensor:
        # A CPU would sum a frequent token's gradient in bf16. A GPU sums it in fp32 as it is.
        dtype = torch.promote_types(self.weight.dtype, torch.float32) if tokens.is_cpu else self.weight.dtype
        return F.embedding(tokens, self.weight.to(dtype)).to(self.weight.dtype)


class Head(nn.Module):
    """Takes the loss inside its own `forward`, the only place where ZeRO-3 has the weight whole."""

    def __init__(self, weight: nn.Parameter, execution: Execution) -> None:
        super().__init__()
        self.weight, self.execution = weight, execution

    def forward(self, x: Tensor, targets: Tensor | None, by_token: bool) -> tuple[Tensor | None, Tensor | None]:
        if targets is None:
            return F.linear(x, self.weight), None
        if by_token:
            return None, token_scores(x, self.weight, targets)
        return None, self.execution.kernels.loss(x, self.weight, targets, self.execution.compiled)


class Decoder(nn.Module):
    """Built without meaningful weights: see `model.weights.initialise`."""

    def __init__(self, config: ModelConfig, execution: Execution | None = None) -> None:
        super().__init__()
        self.config, self.execution = config, execution or Execution()
        width, indices = config.hidden_size, range(config.num_hidden_layers)
        self.embed_tokens = Embedding(config.vocab_size, width)
        self.layers = nn.ModuleList(Layer(config, self.execution, config.has_depth_path and i > 0) for i in indices)
        self.injectors = nn.ModuleDict()
        for index in indices:
            if config.dsrn and config.has_injector(index):
                self.injectors[str(index)] = Injector(width, config.dsrn.state_dim, self.execution)
        self.norm = Norm(config, self.execution.kernels)
        head = self.embed_tokens.weight if config.tie_word_embeddings else parameter(config.vocab_size, width)
        self.lm_head = Head(head, self.execution)

    def forward(
        self, tokens: Tensor, starts: Tensor, state: State, targets: Tensor | None = None, with_head: bool = True,
        by_token: bool = False, forgetful: bool = False,
    ) -> Output:  # fmt: skip
        """One chunk: `tokens`, `starts` and `targets` are [B, T]. A negative target is masked.

        For evaluation, `by_token` makes the loss `kernels.loss.token_scores`, and `forgetful` clears the recurrent
        states once a window, while attention goes on.
        """
        x = self.embed_tokens(tokens)
        if self.training and torch.is_grad_enabled():
            x.requires_grad_()  # though the embedding be frozen: by x's gradient ZeRO-3 knows that a block is done
        at = locate(starts, state.position, self.config, self.execution.kernels, x.dtype)
        if forgetful:
            at = at._replace(starts=at.position % self.config.window == 0)
        sources = x.new_empty(len(self.layers) - 1 if self.config.has_depth_path else 0, *x.shape)
        carried = []
        statistics: Statistics = {}
        for index, (layer, before) in enumerate(zip(self.layers, state.layers, strict=True)):
            # `.data` hides from autograd that later layers write to the buffer; they never touch this part.
            u = sources[:index].data if index and len(sources) else None
            x, after, measured = layer(x, at, before._replace(h=None, c=None), u)
            statistics |= {f"moda/{name}/{index}": value for name, value in measured.items()}
            if str(index) in self.injectors:
                x, h, c, measured = self.injectors[str(index)](x, at.starts, before.h, before.c)
                after = after._replace(h=h, c=c)
                statistics |= {f"dsrn/{name}/{index}": value for name, value in measured.items()}
            if index < len(sources):
                sources[index] = F.rms_norm(x.detach(), x.shape[-1:], eps=self.config.rms_norm_eps)
            carried.append(after)
        statistics["attended_keys"] = (at.position + 1).clamp(max=self.config.window).float().mean(1)
        logits, loss = self.lm_head(self.norm(x), targets, by_token) if with_head else (None, None)
        return Output(logits, loss, State(at.position[:, -1] + 1, tuple(carried)), statistics)
