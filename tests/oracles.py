"""The whole model as docs/model.md gives its equations, for one document and one token at a time.

It is slow and plain, and it shares no code with what a run executes. Its softmax and its feature map are those of the
kernels' reference versions. Throughout, `w` maps a parameter's name to its value.
"""

import torch
import torch.nn.functional as F

from longcarry.kernels.common.reference import repeat_for_query_heads, softmax_attention
from longcarry.kernels.linear_attention.reference import phi


def rms(x, eps=1e-6):
    return x / (x.square().mean() + eps).sqrt()


def rotate(x, position, theta):
    """RoPE, as a rotation of complex numbers."""
    half = x.shape[-1] // 2
    angle = position * theta ** (-torch.arange(half, dtype=torch.float64) / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angle), angle)
    return torch.cat([turned.real, turned.imag], -1)


def under(prefix, weights):
    """The weights whose names begin with `prefix`, named without it."""
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


def window_path(config, q, keys, values):
    """Softmax attention of the newest token over its window and the sinks. `q` is not yet rotated."""
    position = len(keys) - 1
    oldest = position - config.window + 1
    q_hat = rotate(q, position, config.rope_theta)
    q_sink = rotate(q, min(position, config.window + config.sinks - 1), config.rope_theta)
    visible = [j for j in range(position + 1) if j >= oldest or j < config.sinks]
    queries = torch.stack([q_hat if j >= oldest else q_sink for j in visible])
    out, _ = softmax_attention(queries, keys[visible], values[visible], config.softcap)
    return out


def linear_path(q_hat, keys, values):
    heads = len(q_hat)
    weights = (phi(q_hat) * phi(repeat_for_query_heads(keys, heads))).sum(-1, keepdim=True)
    return (weights * repeat_for_query_heads(values, heads)).sum(0) / (weights.sum(0) + 1e-6)


def depth_path(config, w, q, earlier_layers):
    u = torch.stack(earlier_layers)
    keys = F.linear(u, w["W_dk"]).unflatten(1, (-1, config.head_dim))
    values = F.linear(u, w["W_dv"]).unflatten(1, (-1, config.head_dim))
    out, _ = softmax_attention(q, keys, values, config.softcap)
    return out


def attention(config, w, x, history, earlier_layers):
    """`history` holds the rotated key and the value of each earlier token of the document, and gains this token's."""

    def project(name):
        return F.linear(x, w[f"{name}_proj.weight"], w.get(f"{name}_proj.bias")).view(-1, config.head_dim)

    position = len(history)
    q = project("q")
    history.append((rotate(project("k"), position, config.rope_theta), project("v")))
    keys = torch.stack([key for key, _ in history])
    values = torch.stack([value for _, value in history])
    out = window_path(config, q, keys, values)

    moda = under("moda.", w)
    if "W_alpha" in moda:
        linear = linear_path(rotate(q, position, config.rope_theta), keys, values)
        alpha = torch.sigmoid(moda["W_alpha"] @ x + moda["b_alpha"])
        out = out + (moda["s_lin"] * (1 - alpha))[:, None] * (linear - out)
    if "W_gamma" in moda:
        depth = depth_path(config, moda, q, earlier_layers)
        gamma = torch.sigmoid(moda["W_gamma"] @ x + moda["b_gamma"])
        out = out + (moda["s_depth"] * gamma)[:, None] * (depth - out)
    return w["o_proj.weight"] @ out.flatten()


def mlp(w, x):
    return w["down_proj.weight"] @ (F.silu(w["gate_proj.weight"] @ x) * (w["up_proj.weight"] @ x))


def injector(w, x, state):
    """DSRN. `state` is the fast and the slow state, or None at the document's start."""
    h, c = state or (torch.zeros_like(x), torch.zeros_like(w["b_g"]))
    n = rms(x) * w["norm"]
    e = (x - w["W_p"] @ h).square().clamp(max=10).mean()
    z = torch.sigmoid(w["W_z"] @ n + w["b_z"])
    h = (1 - z) * h + z * torch.tanh(w["W_r"] @ n + w["b_r"])
    g = torch.sigmoid(w["W_g"] @ h + w["b_g"] + e * F.softplus(w["lambda_"]))
    c = (1 - g) * c + g * torch.tanh(w["W_m"] @ h + w["b_m"])
    return x + w["W_read"] @ c, (h, c)


def document_logits(config, weights, tokens):
    """The logits of one document by itself. `weights` are in fp64, on the CPU."""
    layers = range(config.num_hidden_layers)
    eps = config.rms_norm_eps
    head = weights.get("lm_head.weight", weights["embed_tokens.weight"])
    histories = [[] for _ in layers]
    states = {}
    logits = []
    for token in tokens:
        x = weights["embed_tokens.weight"][token]
        earlier_layers = []
        for i in layers:
            w = under(f"layers.{i}.", weights)
            n = rms(x, eps) * w["input_layernorm.weight"]
            x = x + attention(config, under("self_attn.", w), n, histories[i], earlier_layers)
            n = rms(x, eps) * w["post_attention_layernorm.weight"]
            x = x + mlp(under("mlp.", w), n)
            if config.dsrn and i % config.dsrn.stride == config.dsrn.stride - 1:
                x, states[i] = injector(under(f"injectors.{i}.", weights), x, states.get(i))
            earlier_layers.append(rms(x.detach(), eps))
        logits.append(head @ (rms(x, eps) * weights["norm.weight"]))
    return torch.stack(logits)
