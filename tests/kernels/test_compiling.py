from concurrent.futures import ThreadPoolExecutor

import torch

from longcarry.kernels.common.compiling import compiled


def double(x):
    return 2 * x


def test_a_function_gets_more_graphs_than_torch_allows_on_any_thread():
    """On a GPU, activations are recomputed on autograd's own thread."""
    assert torch._dynamo.config.recompile_limit < 12  # nothing in the tests hides the limit
    function = compiled(double)

    def sums():
        with torch.compiler.set_stance(force_backend="eager"):
            return [function(torch.ones(size)).sum() for size in range(12)]

    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(sums).result() == [2 * size for size in range(12)]
