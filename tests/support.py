"""Models and back ends for the kernel and model tests. They run on a GPU if there is one."""

from collections import defaultdict
from pathlib import Path

import pytest
import torch

from longcarry.configs.schema import ModelConfig
from longcarry.kernels.backends import PORTABLE, numba_kernels, triton_kernels
from longcarry.model.audit import randomise_weights
from longcarry.model.block import Execution
from longcarry.model.decoder import Decoder
from longcarry.model.state import State

ROOT = Path(__file__).parent.parent
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
BACKENDS = defaultdict(numba_kernels, portable=PORTABLE, triton=triton_kernels())  # "numba" on demand
TRITON_HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter's bf16 arithmetic is wrong

PRECISIONS = [
    ("portable", torch.float32),
    ("portable", torch.bfloat16),
    ("triton", torch.float32),
    ("triton", TRITON_HALF),
]
NUMBA = [] if ON_GPU else [("numba", torch.float32), ("numba", torch.bfloat16)]  # for tests that attend

each_backend = pytest.mark.parametrize("backend", ["portable", "triton"])
each_backend_and_precision = pytest.mark.parametrize(("backend", "dtype"), PRECISIONS, ids=str)
each_attention = pytest.mark.parametrize("backend", dict(PRECISIONS + NUMBA))
each_attention_and_precision = pytest.mark.parametrize(("backend", "dtype"), PRECISIONS + NUMBA, ids=str)

SHAPE = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "window": 8,
    "sinks": 2,
    "dsrn": {"stride": 2, "state_dim": 16, "half_life": (1, 64)},
    "moda": {"depth_kv_heads": 1, "softcap": 5},
}


def shape(**changes):
    return ModelConfig(**SHAPE | changes)


def lively(config, backend="portable", dtype=torch.float32, **execution):
    return randomise_weights(Decoder(config, Execution(BACKENDS[backend], **execution))).to(DEVICE, dtype)


def zero_state(model, rows=1):
    return State.zeros(model.config, rows, model.norm.weight.dtype, DEVICE)


def packed(lengths, seed=0, vocabulary=SHAPE["vocab_size"]):
    """One row of random documents with these lengths: tokens and starts, each [1, T]."""
    tokens = torch.randint(vocabulary, (1, sum(lengths)), generator=torch.Generator().manual_seed(seed))
    starts = torch.cat([torch.arange(length) == 0 for length in lengths])[None]
    return tokens.to(DEVICE), starts.to(DEVICE)


def weight_gradients(model, logits):
    cotangent = torch.randn(logits.shape, generator=torch.Generator().manual_seed(2)).bfloat16().to(logits)
    grads = torch.autograd.grad(logits, list(model.parameters()), cotangent)
    return dict(zip(dict(model.named_parameters()), grads, strict=True))


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])
