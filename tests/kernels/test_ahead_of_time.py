import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_MEMORY = 99 * 1024  # What a block can have on the smallest card of these architectures.


def is_known_to_spill(binary):
    """The loss's kernel at the 257 tokens of the byte vocabulary, where an odd row length rules out vector loads."""
    return binary["kernel"] == "cross_entropy" and binary["constants"]["V"] == 257


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_at_every_recipes_shapes_to_fast_code(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("ahead_of_time.py")
    output = subprocess.check_output([sys.executable, script, str(architecture)], env=environment, text=True)
    binaries = [json.loads(line) for line in output.splitlines()]
    assert len({binary["kernel"] for binary in binaries}) == 11
    assert [binary for binary in binaries if binary["spilled"] and not is_known_to_spill(binary)] == []
    assert [binary for binary in binaries if binary["shared"] > SHARED_MEMORY] == []
    in_bf16 = [binary for binary in binaries if binary["dtype"] == "bf16"]
    assert [binary for binary in in_bf16 if not {"64", "128"} & set(binary["loads"])] == []
    with_products = [binary for binary in in_bf16 if "D" in binary["constants"]]
    assert with_products and all(binary["tensor_cores"] for binary in with_products)
