"""The whole model against transformers' Qwen2, and against the token-by-token oracle."""

import pytest
import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

from longcarry.kernels.checks import relative_error
from longcarry.model.audit import logits_in_chunks
from tests import oracles
from tests.support import (
    DEVICE,
    each_backend,
    each_backend_and_precision,
    flat,
    lively,
    packed,
    shape,
    weight_gradients,
)


@each_backend
@pytest.mark.parametrize("tied", [True, False])
def test_with_both_switches_off_it_is_qwen2(backend, tied):
    heads = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = shape(**heads, window=128, dsrn=None, moda=None, tie_word_embeddings=tied, rope_theta=1e6)
    model = lively(config, backend)
    shared = config.model_dump(exclude={"window", "sinks", "dsrn", "moda", "memories", "attention_bias", "rope_theta"})
    qwen2 = Qwen2ForCausalLM(Qwen2Config(**shared, rope_parameters={"rope_type": "default", "rope_theta": 1e6}))
    qwen2.load_state_dict({("" if "lm_head" in name else "model.") + name: w for name, w in model.state_dict().items()})
    tokens, starts = packed([128])
    error = relative_error(logits_in_chunks(model, tokens, starts), qwen2.to(DEVICE)(tokens).logits)
    print(f"relative error {error:.1e}")
    assert error < 1e-5


def errors_against_oracle(model, lengths, sizes):
    """Of the logits, and of each weight's gradient."""
    tokens, starts = packed(lengths)
    weights = {name: weight.detach().cpu().double().requires_grad_() for name, weight in model.named_parameters()}
    expected = torch.cat([oracles.document_logits(model.config, weights, d) for d in tokens[0].cpu().split(lengths)])
    actual = logits_in_chunks(model, tokens, starts, sizes)[0]
    cotangent = torch.randn(actual.shape, generator=torch.Generator().manual_seed(2)).bfloat16()
    expected.backward(cotangent.double())
    grads = {name: grad.cpu() for name, grad in weight_gradients(model, actual).items()}
    expected_grads = {name: weight.grad for name, weight in weights.items()}
    return relative_error(actual.cpu(), expected), grads, expected_grads


@each_backend_and_precision
def test_window_sinks_and_memory_match_the_oracle_on_documents_several_windows_long(backend, dtype):
    error, grads, expected = errors_against_oracle(lively(shape(), backend, dtype), [37, 1, 9, 26], [30, 43])
    if dtype == torch.float32:
        assert error < 1e-5
        assert {name for name in grads if relative_error(grads[name], expected[name]) > 5e-5} == set()
    else:
        assert error < 3e-2
        assert relative_error(flat(grads), flat(expected)) < 6e-2


@pytest.mark.parametrize(
    "switches",
    [
        {"dsrn": None, "moda": None, "sinks": 0},
        {"dsrn": None, "moda": None, "sinks": 4},
        {"dsrn": None, "moda": None, "sinks": 5, "window": 1},
        {"moda": None, "dsrn": {"stride": 1, "state_dim": 8}, "attention_bias": False, "tie_word_embeddings": False},
        {"dsrn": None, "moda": {"linear": False}, "num_attention_heads": 4, "num_key_value_heads": 2},
        {"dsrn": None, "moda": {"depth": False}},
        {"dsrn": None, "num_hidden_layers": 1},
    ],
    ids=str,
)
def test_each_switch_matches_the_oracle(switches):
    error, grads, expected = errors_against_oracle(lively(shape(**switches)), [3, 33, 12], [4, 1, 20, 23])
    assert error < 1e-5
    assert relative_error(flat(grads), flat(expected)) < 2e-5
