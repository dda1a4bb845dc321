"""The equations of docs/model.md, one token at a time. Slow, plain, and sharing no code with the product."""

import torch
import torch.nn.functional as F


def cap(scores, softcap):
    return scores if softcap is None else softcap * torch.tanh(scores / softcap)


def phi(x):
    return F.elu(x) + 1


def for_each_query_head(x, heads):
    return x.repeat_interleave(heads // x.shape[-2], -2)


def gated_scan(inputs, bias, starts, state, surprise, weight):
    (logits, values), states = inputs.chunk(2, -1), []
    for t in range(logits.shape[1]):
        gate = torch.sigmoid(logits[:, t] + bias + (0 if surprise is None else surprise[:, t, None] * weight))
        state = (1 - gate) * torch.where(starts[:, t, None], 0, state) + gate * torch.tanh(values[:, t])
        states.append(state)
    return torch.stack(states, 1), state


def linear_attention(q, k, v, starts, sums):
    outs = []
    for t in range(q.shape[1]):
        value_and_one = F.pad(v[:, t], (0, 1), value=1)
        sums = torch.where(starts[:, t, None, None, None], 0, sums) + value_and_one[..., None] * phi(k[:, t, :, None])
        total = (sums.repeat_interleave(q.shape[2] // k.shape[2], 1) * phi(q[:, t, :, None])).sum(-1)
        outs.append(total[..., :-1] / (total[..., -1:] + 1e-6))
    return torch.stack(outs, 1), sums


def attend(q, k, v, softcap):
    """q [..., H, d] over the first dimension of k and v [n, ..., G, d]. Returns the output and the log-sum-exp."""
    k, v = for_each_query_head(k, q.shape[-2]), for_each_query_head(v, q.shape[-2])
    scores = cap((q * k).sum(-1) / q.shape[-1] ** 0.5, softcap)
    return (scores.softmax(0)[..., None] * v).sum(0), scores.logsumexp(0)


def depth_attention(q, kv, softcap):
    return attend(q, *kv.unbind(3), softcap)[0]


def window_attention(q, k, v, first, softcap):
    carried, results = k.shape[1] - q.shape[1], []
    for row, lows in enumerate(first.tolist()):
        for t, low in enumerate(lows):
            results.append(attend(q[row, t], k[row, low : carried + t + 1], v[row, low : carried + t + 1], softcap))
    return tuple(torch.stack(part).unflatten(0, first.shape) for part in zip(*results, strict=True))


def rms(x, eps=1e-6):
    return x / (x.square().mean() + eps).sqrt()


def rotate(x, position, theta):
    half = x.shape[-1] // 2
    angle = position * theta ** (-torch.arange(half, dtype=torch.float64) / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angle), angle)
    return torch.cat([turned.real, turned.imag], -1)


def under(prefix, weights):
    return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}


def attention(config, w, x, history, sources):
    """`history` holds the rotated key and the value of each earlier token of the document."""
    p, heads, theta = len(history), config.num_attention_heads, config.rope_theta
    q, k, v = (F.linear(x, w[f"{n}_proj.weight"], w.get(f"{n}_proj.bias")).view(-1, config.head_dim) for n in "qkv")
    history.append((rotate(k, p, theta), v))
    keys, values = (torch.stack(part) for part in zip(*history, strict=True))
    q_hat, q_sink = rotate(q, p, theta), rotate(q, min(p, config.window + config.sinks - 1), theta)
    seen = [j for j in range(p + 1) if j > p - config.window or j < config.sinks]
    queries = torch.stack([q_hat if j > p - config.window else q_sink for j in seen])
    out, w = attend(queries, keys[seen], values[seen], config.softcap)[0], w | under("moda.", w)
    if "W_alpha" in w:
        weights = (phi(q_hat) * phi(for_each_query_head(keys, heads))).sum(-1, keepdim=True)
        lin = (weights * for_each_query_head(values, heads)).sum(0) / (weights.sum(0) + 1e-6)
        alpha = torch.sigmoid(w["W_alpha"] @ x + w["b_alpha"])
        out = out + (w["s_lin"] * (1 - alpha))[:, None] * (lin - out)
    if "W_gamma" in w:
        keys, values = (F.linear(torch.stack(sources), w[n]).unflatten(1, (-1, q.shape[1])) for n in ("W_dk", "W_dv"))
        gamma = torch.sigmoid(w["W_gamma"] @ x + w["b_gamma"])
        out = out + (w["s_depth"] * gamma)[:, None] * (attend(q, keys, values, config.softcap)[0] - out)
    return w["o_proj.weight"] @ out.flatten()


def injector(w, x, h, c):
    n = rms(x) * w["norm"]
    e = (x - w["W_p"] @ h).square().clamp(max=10).mean()
    z = torch.sigmoid(w["W_z"] @ n + w["b_z"])
    h = (1 - z) * h + z * torch.tanh(w["W_r"] @ n + w["b_r"])
    g = torch.sigmoid(w["W_g"] @ h + w["b_g"] + e * F.softplus(w["lambda_"]))
    c = (1 - g) * c + g * torch.tanh(w["W_m"] @ h + w["b_m"])
    return x + w["W_read"] @ c, h, c


def document_logits(config, weights, tokens):
    """One document, alone. `weights` are fp64, on the CPU."""
    layers, eps = range(config.num_hidden_layers), config.rms_norm_eps
    histories, memories, logits = [[] for _ in layers], {}, []
    for token in tokens:
        x, sources = weights["embed_tokens.weight"][token], []
        for i in layers:
            w = under(f"layers.{i}.", weights)
            n = rms(x, eps) * w["input_layernorm.weight"]
            x = x + attention(config, under("self_attn.", w), n, histories[i], sources)
            n = rms(x, eps) * w["post_attention_layernorm.weight"]
            x = x + w["mlp.down_proj.weight"] @ (F.silu(w["mlp.gate_proj.weight"] @ n) * (w["mlp.up_proj.weight"] @ n))
            if config.dsrn and i % config.dsrn.stride == config.dsrn.stride - 1:
                w = under(f"injectors.{i}.", weights)
                x, *memories[i] = injector(w, x, *memories.get(i, (x.new_zeros(len(x)), x.new_zeros(len(w["b_g"])))))
            sources.append(rms(x.detach(), eps))
        head = weights.get("lm_head.weight", weights["embed_tokens.weight"])
        logits.append(head @ (rms(x, eps) * weights["norm.weight"]))
    return torch.stack(logits)
