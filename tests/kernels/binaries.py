"""What every binary that ahead_of_time.py builds must satisfy."""

import json
import os
import subprocess
import sys
from pathlib import Path

SHARED_MEMORY = 99 * 1024  # What a block can have on the smallest card from sm_80 on.
SHARED_MEMORY_ON_HOPPER = 227 * 1024  # The MLP's kernels run only there.


def is_known_to_spill(binary):
    """The loss's kernel at the 257 tokens of the byte vocabulary, where an odd row length rules out vector loads."""
    return binary["kernel"] == "cross_entropy" and binary["constants"]["V"] == 257


def assert_fast_code(architecture, *recipes):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), str(architecture), *recipes]
    binaries = [json.loads(line) for line in subprocess.check_output(command, env=environment, text=True).splitlines()]
    assert len({binary["kernel"] for binary in binaries}) == (16 if architecture >= 90 else 14)
    for binary in binaries:
        is_mlp = binary["kernel"].startswith("swiglu")
        assert not binary["spilled"] or is_known_to_spill(binary), binary
        assert not binary["waits_for_each_product"], binary
        assert binary["shared"] <= (SHARED_MEMORY_ON_HOPPER if is_mlp else SHARED_MEMORY), binary
        if binary["dtype"] != "fp32":
            assert binary["bulk_copies"] if is_mlp else {"64", "128"} & set(binary["loads"]), binary
            assert binary["tensor_cores"] or "D" not in binary["constants"], binary
