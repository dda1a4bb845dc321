import pytest

from tests.kernels.binaries import assert_fast_code


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_at_every_recipes_shapes_to_fast_code(architecture):
    assert_fast_code(architecture)
