"""transformers' Qwen2 layers with DSRN and MoDA added, compiled a layer at a time. The weights have our names."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.qwen2.modeling_qwen2 import (
    Qwen2DecoderLayer,
    Qwen2RMSNorm,
    Qwen2RotaryEmbedding,
    apply_rotary_pos_emb,
)

from benchmarks.rival import operations
from benchmarks.rival.packing import Packing, upload
from benchmarks.rival.qwen2 import qwen2_config
from benchmarks.rival.softmax import Attention
from longcarry.configs.schema import ModelConfig
from longcarry.data.loader.batches import MicroBatch
from longcarry.model.dsrn import MAX_SQUARED_ERROR
from longcarry.model.weights import WeightOf, shapes_of


class Layer(Qwen2DecoderLayer):
    def __init__(self, model: ModelConfig, index: int) -> None:
        super().__init__(qwen2_config(model), index)
        self.softcap = model.softcap
        self.has_linear_path = model.has_linear_path
        self.self_attn.moda = nn.Module()

    @torch.compile(dynamic=False)
    def forward(
        self,
        x: Tensor,
        packing: Packing,
        rotation: tuple[Tensor, Tensor],
        attention: Attention,
        mask: Any,
        u: Tensor | None,
    ) -> Tensor:
        """`u` holds the normalised outputs of the earlier layers, or is None where there is no depth path."""
        attn = self.self_attn
        moda = attn.moda
        by_head = (-1, attn.head_dim)
        n = self.input_layernorm(x)
        q, k, v = [linear(n).unflatten(-1, by_head) for linear in (attn.q_proj, attn.k_proj, attn.v_proj)]
        q_hat, k_hat = apply_rotary_pos_emb(q, k, *rotation, unsqueeze_dim=2)
        seq = attention.attend(q_hat, k_hat, v, mask, self.softcap)
        if self.has_linear_path:
            inputs = operations.linear_inputs(q_hat, k_hat, v, packing.starts)
            numerator, key_sums = operations.linear_sums(inputs, packing)
            lin = operations.linear_output(inputs, numerator, key_sums).view_as(seq)
            alpha = F.linear(n, moda.W_alpha, moda.b_alpha).float().sigmoid()
            seq = seq + (moda.s_lin * (1 - alpha))[..., None] * (lin - seq)
        if u is not None:
            keys = F.linear(u, moda.W_dk).unflatten(-1, by_head)
            values = F.linear(u, moda.W_dv).unflatten(-1, by_head)
            depth = operations.depth_attention(q, keys, values, self.softcap)
            gamma = F.linear(n, moda.W_gamma, moda.b_gamma).float().sigmoid()
            seq = seq + (moda.s_depth * gamma)[..., None] * (depth - seq)
        x = x + attn.o_proj(seq.to(x.dtype).flatten(2))
        return x + self.mlp(self.post_attention_layernorm(x))


class Injector(nn.Module):
    @torch.compile(dynamic=False)
    def forward(self, x: Tensor, starts: Tensor) -> Tensor:
        n = F.rms_norm(x, x.shape[-1:], self.norm, 1e-6)
        fast = operations.scan_inputs(starts, F.linear(n, self.W_z), F.linear(n, self.W_r, self.b_r), self.b_z)
        h = operations.scan(*fast)
        h_before = F.pad(h[:, :-1], (0, 0, 1, 0)).masked_fill(starts[..., None], 0)
        e = (x.float() - F.linear(h_before, self.W_p)).square().clamp(max=MAX_SQUARED_ERROR).mean(-1)
        g = F.linear(h, self.W_g)
        m = F.linear(h, self.W_m, self.b_m)
        slow = operations.scan_inputs(starts, g, m, self.b_g, e, F.softplus(self.lambda_.float()))
        c = operations.scan(*slow)
        return x + F.linear(c, self.W_read)


class Rival(nn.Module):
    """It does less than ours: it carries no state across a cut, and gathers no statistics."""

    def __init__(self, model: ModelConfig, weight_of: WeightOf, device: str) -> None:
        super().__init__()
        if model.sinks or not model.attention_bias:
            raise ValueError("the rival needs model.sinks=0 and model.attention_bias=true")
        self.settings = model
        self.place = device
        # Only the method is kept. As a child module, the rotary embedding would be cast to bf16 with the weights.
        self.rotate = Qwen2RotaryEmbedding(qwen2_config(model)).to(device).forward
        indices = range(model.num_hidden_layers)
        with torch.device("meta"):
            self.embed_tokens = nn.Embedding(model.vocab_size, model.hidden_size)
            self.layers = nn.ModuleList(Layer(model, index) for index in indices)
            with_injector = indices[model.dsrn.stride - 1 :: model.dsrn.stride] if model.dsrn else []
            self.injectors = nn.ModuleDict({str(index): Injector() for index in with_injector})
            self.norm, self.lm_head = Qwen2RMSNorm(model.hidden_size, model.rms_norm_eps), nn.Module()
        for name, shape in shapes_of(model).items():
            owner, _, kind = name.rpartition(".")
            setattr(self.get_submodule(owner), kind, nn.Parameter(weight_of(name, shape).to(device, copy=True)))

    def forward(self, batch: MicroBatch, attention: Attention) -> Tensor:
        """Return the loss, summed over the tokens."""
        model = self.settings
        packing = Packing.of(batch.starts, self.place)
        x = self.embed_tokens(upload(batch.tokens, self.place))
        rotation = self.rotate(x, packing.position)
        mask = attention.mask(packing, model.window)
        # The layers' outputs share one buffer, because a stack for each layer would be kept for the backward pass.
        layer_outputs = x.new_empty(len(self.layers) - 1 if model.has_depth_path else 0, *x.shape)
        for index, layer in enumerate(self.layers):
            u = None
            if index > 0 and model.has_depth_path:
                u = layer_outputs[:index].data
                torch._dynamo.maybe_mark_dynamic(u, 0)  # One graph then serves any depth.
            x = layer(x, packing, rotation, attention, mask, u)
            if str(index) in self.injectors:
                x = self.injectors[str(index)](x, packing.starts)
            if index < len(layer_outputs):
                layer_outputs[index] = F.rms_norm(x.detach(), x.shape[-1:], eps=model.rms_norm_eps)
        head = self.embed_tokens if model.tie_word_embeddings else self.lm_head
        return operations.loss(self.norm(x).flatten(0, 1), head.weight, upload(batch.targets, self.place).flatten())
