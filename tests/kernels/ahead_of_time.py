"""Build, with no GPU, the binary of every kernel launch that the recipes make, and report its resources.

    python tests/kernels/ahead_of_time.py 90

prints one JSON object a binary. It must run without TRITON_INTERPRET.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from longcarry.configs.load import load_config, recipe_names
from longcarry.kernels import checks
from longcarry.kernels.backends import triton_kernels

TOOLS = os.environ | {"NVDISASM_PATH": str(Path(triton.knobs.nvidia.nvdisasm.path).parent)}


def launches(architecture):
    """Run the real wrappers, forward and backward, and note each launch in place of making it."""
    noted = {}

    def note(kernel, *arguments, grid, warmup, **options):
        signature, constants, aligned = {}, {}, {}
        for place, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
            if parameter.is_constexpr or value is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            elif torch.is_tensor(value):
                signature[parameter.name], aligned[place,] = mangle_type(value), [["tt.divisibility", 16]]
            else:
                assert parameter.do_not_specialize, "the check at a run's start must use the run's own binary"
                signature[parameter.name] = "i32"
        noted[repr((kernel.__name__, signature, constants, options))] = kernel, signature, constants, aligned, options

    on_hopper = mock.patch("longcarry.kernels.linear_attention.fused.has_warp_groups", return_value=architecture >= 90)
    with mock.patch.object(JITFunction, "run", note), on_hopper:
        for recipe in (name for name in recipe_names() if "staged" not in name):  # those take their shape from the hub
            model = load_config(recipe, ["data.train=unused"]).model
            for dtype in (torch.bfloat16, torch.float32):
                for case in checks.cases(model, dtype, torch.device("cpu"), length=2):
                    checks.results(triton_kernels("cpu"), case)
    return noted.values()


def by_width(code, opcodes):
    """How many instructions move how many bits a thread, to or from global memory."""
    found = re.findall(rf"\b(?:{opcodes})(\.\S+)", code)
    return dict(Counter((re.findall(r"\.[US]?(\d+)\b(?!B)", suffix) or ["32"])[0] for suffix in found))


def loops(code):
    """The number of instructions in each."""
    jumps = re.findall(r"/\*(\w+)\*/[^;]*BRA[^;]*0x(\w+) ?;", code)
    return [size + 1 for place, target in jumps if (size := (int(place, 16) - int(target, 16)) // 16) > 0]


def resources(architecture, kernel, signature, constants, aligned, options):
    binary = triton.compile(
        ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", architecture, 32), options
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        code = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin.name], text=True, env=TOOLS)
    registers, stack, local = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL"))
    return {
        "kernel": kernel.__name__,
        "dtype": next(iter(signature.values())).lstrip("*"),
        "constants": {name: value for name, value in constants.items() if value is not None},
        "registers": registers,
        "spilled": stack + local,
        "shared": binary.metadata.shared,
        "tensor_cores": bool(re.search(r"mma\.", binary.asm["ptx"])),
        "loads": by_width(code, "LDG|LDGSTS"),
        "stores": by_width(code, "STG"),
        "loops": loops(code),
    }


if __name__ == "__main__":
    for launch in launches(int(sys.argv[1])):
        print(json.dumps(resources(int(sys.argv[1]), *launch)), flush=True)
