"""The one way in which longcarry calls torch.compile."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

# A function needs a graph for each kind of layer, stage, gradient mode and micro-batch size. torch's own limit is 8.
MOST_GRAPHS = 256

# Inductor prints this five-line warning for each graph, about the softmax over the sinks, which has only five terms.
warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")
# Inductor suggests TF32, but a run in fp32 is meant to have all of its precision.
warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` without graph breaks, and separately for each set of shapes."""
    graphs = torch.compile(function, fullgraph=True, dynamic=False)

    def call(*arguments: Any, **options: Any) -> Any:
        # The limit is set at each call. Newer releases of torch keep it for each thread, and on a GPU the backward pass
        # runs on a thread of its own.
        with torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS):
            return graphs(*arguments, **options)

    return call


def compiled_if(condition: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    return compiled(function) if condition else function
