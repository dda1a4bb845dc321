"""Compile every Triton kernel launch that the recipes make, without a GPU, and report what each binary uses.

    python tests/kernels/ahead_of_time.py 90

The argument is the GPU's architecture, here sm_90. The script prints one JSON object for each binary. It must run
without TRITON_INTERPRET.
"""

import hashlib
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
INSTRUCTION_BYTES = 16


def recipe_cases():
    """A call of each operation at each recipe's shapes, in both precisions."""
    for recipe in recipe_names():
        if "staged" in recipe:  # These take their shapes from a model on the hub.
            continue
        model = load_config(recipe, ["data.train=unused"]).model
        for dtype in (torch.bfloat16, torch.float32):
            yield from checks.cases(model, dtype, torch.device("cpu"), length=2)
            # The size of the vocabulary is compiled into the loss's kernel, and the cases above have a small one.
            x = torch.zeros(2, 1, dtype=dtype)
            weight = torch.zeros(model.vocab_size, 1, dtype=dtype)
            yield checks.Case("loss", (x, weight, torch.zeros(2, dtype=torch.int64), False))


def launches(architecture):
    """Run the real wrappers, forward and backward, and note each launch instead of making it."""
    noted = {}

    def note(kernel, *arguments, grid, warmup, **options):
        signature = {}
        constants = {}
        aligned = {}
        for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
            if parameter.is_constexpr or value is None:
                signature[parameter.name] = "constexpr"
                constants[parameter.name] = value
            elif torch.is_tensor(value):
                signature[parameter.name] = mangle_type(value)
                aligned[(index,)] = [["tt.divisibility", 16]]
            else:
                assert parameter.do_not_specialize, "the check at a run's start must use the run's own binary"
                signature[parameter.name] = "i32"
        key = repr((kernel.__name__, signature, constants, options))
        noted[key] = (kernel, signature, constants, aligned, options)

    on_hopper = mock.patch("longcarry.kernels.linear_attention.fused.has_warp_groups", return_value=architecture >= 90)
    with mock.patch.object(JITFunction, "run", note), on_hopper:
        for case in recipe_cases():
            checks.results(triton_kernels("cpu"), case)
    return noted.values()


def by_width(code, opcodes):
    """Count the instructions with these opcodes by the number of bits that each moves for a thread."""
    counts = Counter()
    for suffix in re.findall(rf"\b(?:{opcodes})(\.\S+)", code):
        width = re.search(r"\.[US]?(\d+)\b(?!B)", suffix)
        counts[width[1] if width else "32"] += 1
    return dict(counts)


def loop_sizes(code):
    """The number of instructions in each loop, which is found by its jump backwards."""
    sizes = []
    for address, target in re.findall(r"/\*(\w+)\*/[^;]*BRA[^;]*0x(\w+) ?;", code):
        distance = (int(address, 16) - int(target, 16)) // INSTRUCTION_BYTES
        if distance > 0:
            sizes.append(distance + 1)
    return sizes


def digest(code):
    """A hash of the machine instructions alone. It stays the same when a change only renames or reformats."""
    instructions = "\n".join(line for line in code.splitlines() if "/*" in line)
    return hashlib.sha256(instructions.encode()).hexdigest()[:16]


def resources(architecture, kernel, signature, constants, aligned, options):
    target = GPUTarget("cuda", architecture, 32)
    binary = triton.compile(ASTSource(kernel, signature, constants, aligned), target, options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        code = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin.name], text=True, env=TOOLS)

    def used(resource):
        return int(re.search(rf"{resource}:(\d+)", usage)[1])

    return {
        "kernel": kernel.__name__,
        "dtype": next(iter(signature.values())).lstrip("*"),
        "constants": {name: value for name, value in constants.items() if value is not None},
        "warps": binary.metadata.num_warps,
        "registers": used("REG"),
        "spilled": used("STACK") + used("LOCAL"),
        "shared": binary.metadata.shared,
        "tensor_cores": bool(re.search(r"mma\.", binary.asm["ptx"])),
        "loads": by_width(code, "LDG|LDGSTS"),
        "stores": by_width(code, "STG"),
        "loops": loop_sizes(code),
        "digest": digest(code),
    }


if __name__ == "__main__":
    architecture = int(sys.argv[1])
    for launch in launches(architecture):
        print(json.dumps(resources(architecture, *launch)), flush=True)
