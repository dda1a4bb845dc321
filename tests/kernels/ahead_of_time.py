"""Compile every Triton kernel launch that the recipes make, without a GPU, and report what each binary uses.

    python tests/kernels/ahead_of_time.py 90

The first argument is the GPU's architecture, here sm_90, and any others name the operations to take.
The script prints one JSON object for each binary. It must run without TRITON_INTERPRET.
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
from triton.tools.tensor_descriptor import TensorDescriptor

from longcarry.configs.load import load_config, recipe_names
from longcarry.kernels import checks
from longcarry.kernels.backends import triton_kernels
from longcarry.kernels.candidates import candidates

TOOLS = os.environ | {"NVDISASM_PATH": str(Path(triton.knobs.nvidia.nvdisasm.path).parent)}
INSTRUCTION_BYTES = 16


def recipe_cases(with_fp8):
    """A call of each operation at each recipe's shapes, in each precision."""
    for recipe in recipe_names():
        if "staged" in recipe:  # These take their shapes from a model on the hub.
            continue
        model = load_config(recipe, ["data.train=unused"]).model
        for dtype, fp8 in [(torch.bfloat16, False), (torch.float32, False), *[(torch.bfloat16, True)] * with_fp8]:
            yield from checks.cases(model, dtype, torch.device("cpu"), length=2, fp8=fp8)
            # The size of the vocabulary is compiled into the loss's kernel, and the cases above have a small one.
            x = torch.zeros(2, 16, dtype=dtype)
            weight = torch.zeros(model.vocab_size, 16, dtype=dtype)
            yield checks.Case("fp8_loss" if fp8 else "loss", (x, weight, torch.zeros(2, dtype=torch.int64), False))


def implementations(operation):
    """Enough of them to launch each kernel with each of its tiles."""
    if operation == "window_attention":
        return [one for name, one in candidates(operation).items() if name.startswith("Triton")]
    if operation.endswith("mlp"):
        return [candidates(operation)[f"Triton, {size} and {size} tiles"] for size in ("large", "small")]
    return [getattr(triton_kernels(), operation)]


def launches(architecture, operations):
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
            elif isinstance(value, TensorDescriptor):
                signature[parameter.name] = mangle_type(value)
            else:
                assert parameter.do_not_specialize, "the check at a run's start must use the run's own binary"
                signature[parameter.name] = "i32"
        key = repr((kernel.__name__, signature, constants, options))
        noted[key] = (kernel, signature, constants, aligned, options)

    taken = set()
    on_hopper = {"return_value": architecture >= 90}
    with (
        mock.patch.object(JITFunction, "run", note),
        mock.patch("longcarry.kernels.linear_attention.fused.has_warp_groups", **on_hopper),
        mock.patch("longcarry.kernels.mlp.fused.has_warp_groups", **on_hopper),
        mock.patch.object(checks._Draws, "weight", lambda draws, *shape: torch.empty(shape, dtype=draws.dtype)),
    ):
        for case in recipe_cases(with_fp8=architecture >= 89):
            kind = repr([case.operation, *((x.shape, x.dtype) if torch.is_tensor(x) else x for x in case.arguments)])
            if kind in taken or (operations and case.operation not in operations):
                continue
            taken.add(kind)
            for implementation in implementations(case.operation):
                checks.results(triton_kernels()._replace(**{case.operation: implementation}), case)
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
        "dtype": re.match(r"(?:\*|tensordesc<)(\w+)", next(iter(signature.values())))[1],
        "constants": {name: value for name, value in constants.items() if value is not None},
        "warps": binary.metadata.num_warps,
        "registers": used("REG"),
        "spilled": used("STACK") + used("LOCAL"),
        "shared": binary.metadata.shared,
        "tensor_cores": bool(re.search(r"mma\.", binary.asm["ptx"])),
        "loads": by_width(code, "LDG|LDGSTS"),
        "stores": by_width(code, "STG"),
        "bulk_copies": "UTMALDG" in code,
        "serialised": "WARPGROUP.DEPBAR" in code and code.count("WARPGROUP.DEPBAR") >= code.count("GMMA"),
        "loops": loop_sizes(code),
        "digest": digest(code),
    }


if __name__ == "__main__":
    architecture = int(sys.argv[1])
    for launch in launches(architecture, sys.argv[2:]):
        print(json.dumps(resources(architecture, *launch)), flush=True)
