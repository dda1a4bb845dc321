from tests.kernels.binaries import assert_fast_code


def test_every_kernel_compiles_to_fast_code_for_an_h100():
    """`make cuda-check` does the same at every recipe's shapes, and for an A100 too."""
    assert_fast_code(90, "qwen2-0.5b-dsrn-moda")
