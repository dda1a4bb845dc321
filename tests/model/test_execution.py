"""Compilation and activation checkpointing change nothing that the model computes."""

import pytest
import torch
from torch._dynamo.utils import counters

from longcarry.kernels.checks import relative_error
from longcarry.model.block import Execution
from longcarry.model.decoder import Decoder
from tests.support import BACKENDS, DEVICE, ON_GPU, each_backend, flat, lively, packed, shape, zero_state


def two_chunks(model, lengths):
    """The losses, the last state and the gradients, as training takes them."""
    tokens, starts = packed(lengths)
    state = zero_state(model)
    losses = []
    model.zero_grad()
    for chunk in zip(tokens.chunk(2, 1), starts.chunk(2, 1), tokens.roll(-1, 1).chunk(2, 1), strict=True):
        _, loss, state, _ = model(*(x.clone(memory_format=torch.contiguous_format) for x in chunk[:2]), state, chunk[2])
        loss.backward()
        state = state.map(torch.Tensor.detach)
        losses.append(loss.detach())
    grads = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    return torch.stack(losses), flat(state.tensors()), flat(grads)


@each_backend
@pytest.mark.parametrize("frozen_backbone", [False, True])
def test_activation_checkpointing(backend, frozen_backbone):
    models = [lively(shape(), backend, activation_checkpointing=on) for on in (True, False)]
    for name, weight in (named for model in models for named in model.named_parameters()):
        weight.requires_grad_(not frozen_backbone or "injectors" in name or "moda" in name)
    assert max(map(relative_error, *(two_chunks(model, [17, 7]) for model in models))) < 1e-6


def test_activation_checkpointing_saves_fewer_activations():
    def saved_bytes(on):
        sizes = []
        model = lively(shape(), activation_checkpointing=on)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), lambda _: None):
            model(*packed([200]), zero_state(model))
        return sum(sizes)

    assert saved_bytes(True) < saved_bytes(False) / 5


@each_backend
def test_layers_compile_whole_and_once_however_the_documents_vary(backend):
    """Blocks are compiled with fullgraph=True, so a graph break would raise."""
    torch._dynamo.reset()
    counters.clear()
    config = shape(num_hidden_layers=5)
    compiled = lively(config, backend, compiled=True)
    eager = lively(config, backend)
    # Inductor takes a minute on a CPU, and test_layouts.py runs it on the portable kernels.
    with torch.compiler.set_stance(force_backend="aot_eager" if backend == "portable" and not ON_GPU else None):
        results = [two_chunks(compiled, lengths) for lengths in ([24], [3, 1, 14, 6])]
    # Layers with no, one and many sources; the norm of a source; the injector; the portable loss.
    graphs = 6 if backend == "portable" else 5
    assert counters["stats"]["unique_graphs"] == graphs
    assert not counters["graph_break"]
    assert max(map(relative_error, results[1], two_chunks(eager, [3, 1, 14, 6]))) < 1e-5


def test_a_layer_on_flex_attention_traces_whole_and_once():
    from longcarry.kernels.window_attention.flex import window_attention

    torch._dynamo.reset()
    counters.clear()
    model = Decoder(
        shape(num_hidden_layers=4), Execution(BACKENDS["portable"]._replace(window_attention=window_attention))
    )
    for layer in model.to(DEVICE).layers:
        layer.execution = layer.execution._replace(compiled=True)
    with torch.no_grad(), torch.compiler.set_stance(force_backend="eager"):  # a CPU cannot build the kernel itself
        for lengths in ([24], [3, 21]):
            model(*packed(lengths), zero_state(model))
    assert counters["stats"]["unique_graphs"] == 3
