"""The one way in which longcarry calls torch.compile."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

# A function has a graph for each kind of layer, stage, gradient mode and micro-batch size. torch allows 8.
MOST_GRAPHS = 256

# Inductor says so, in five lines a graph, of the softmax over the sinks, which has five terms.
warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")
warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # a run in fp32 means fp32


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As one graph for each set of shapes."""
    graphs = torch.compile(function, fullgraph=True, dynamic=False)

    def call(*arguments: Any, **options: Any) -> Any:
        # At each call, since newer releases keep this setting by thread, and a GPU's backward pass has its own.
        with torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS):
            return graphs(*arguments, **options)

    return call
