"""The layers against values from the published modules, taken where those do not leak. See tests/golden/README.md."""

import pytest
import torch
from safetensors.torch import load_file

from longcarry.kernels.checks import relative_error
from longcarry.model.attention import Attention
from longcarry.model.block import Execution
from longcarry.model.dsrn import DSRNInjector
from longcarry.model.positions import locate
from longcarry.model.state import State
from tests.support import BACKENDS, DEVICE, ROOT, each_attention, each_backend, shape

NAMES = (
    {"lambda": "lambda_"} | {f"W_{n}": f"{n}_proj.weight" for n in "qkvo"} | {f"b_{n}": f"{n}_proj.bias" for n in "qkv"}
)


def assert_golden(file, layer, run):
    golden = load_file(ROOT / f"tests/golden/{file}.safetensors", str(DEVICE))
    parameters = {name.removeprefix("moda."): weight for name, weight in layer.to(DEVICE).named_parameters()}
    leaves = {"x": golden["x"].requires_grad_()}
    for name in {key.removeprefix("grad.") for key in golden if key.startswith("grad.")} - {"out", "x"}:
        leaves[name] = parameters.pop(NAMES.get(name, name))
        leaves[name].data.copy_(golden[name])
    assert set(parameters) <= {"s_lin", "s_depth"}
    for strength in parameters.values():
        strength.data.fill_(1)

    out = run(golden["x"][None], golden["starts"][None], golden)[0]
    out.backward(golden["grad.out"])
    errors = {name: relative_error(leaf.grad, golden[f"grad.{name}"]) for name, leaf in leaves.items()}
    errors["out"] = relative_error(out, golden["out"])
    print(f"{file}: worst relative error {max(errors.values()):.1e}")
    assert max(errors.values()) < 1e-5, errors


@each_backend
def test_dsrn(backend):
    layer = DSRNInjector(32, 16, Execution(BACKENDS[backend]))
    state = {"h": torch.zeros(1, 32, device=DEVICE), "c": torch.zeros(1, 16, device=DEVICE)}
    assert_golden("dsrn", layer, lambda x, starts, _: layer(x, starts, state)[0])


@each_attention
@pytest.mark.parametrize(("file", "softcap"), [("moda", None), ("moda_softcap", 5)])
@pytest.mark.parametrize("merged", [False, True])
def test_moda(backend, file, softcap, merged):
    heads = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = shape(**heads, window=128, sinks=0, moda={"depth_kv_heads": 2, "softcap": softcap})
    layer = Attention(config, BACKENDS[backend], True, merged)
    state = State.zeros(config, 1, device=DEVICE)
    carried = state.layers[0]

    def run(x, starts, golden):
        positions = locate(starts, state.position, config, BACKENDS[backend], torch.float32)
        return layer(x, positions, carried.cache, carried.memories["sums"], golden["sources"].transpose(0, 1)[:, None])[
            0
        ]

    assert_golden(file, layer, run)
