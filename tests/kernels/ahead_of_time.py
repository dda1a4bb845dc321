"""Compile every Triton kernel launch that the recipes make, without a GPU, and report what each binary uses.

    python tests/kernels/ahead_of_time.py 90

The argument is the GPU's architecture, here sm_90, and the names of some recipes may follow. The script prints one
JSON object for each binary. It must run without TRITON_INTERPRET.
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
from longcarry.kernels.common.fp8 import VALUES
from longcarry.kernels.mlp import operators
from longcarry.kernels.window_attention.fused import TILES, with_tiles

TOOLS = os.environ | {"NVDISASM_PATH": str(Path(triton.knobs.nvidia.nvdisasm.path).parent)}
INSTRUCTION_BYTES = 16


def recipe_models(recipes):
    """The staged recipes are left out, since they take their shapes from a model on the hub."""
    return [load_config(recipe, ["data.train=unused"]).model for recipe in recipes if "staged" not in recipe]


def recipe_cases(models, with_fp8):
    """A call of each operation but the MLP at each recipe's shapes, in each precision."""
    for model in models:
        narrow = model.model_copy(update={"intermediate_size": 16})
        for dtype in (torch.bfloat16, torch.float32):
            cases = checks.cases(narrow, dtype, torch.device("cpu"), length=2)
            yield from (case for case in cases if case.operation != "mlp")
            # The size of the vocabulary is compiled into the loss's kernel, and the cases above have a small one.
            head = (torch.zeros(2, 16, dtype=dtype), torch.zeros(model.vocab_size, 16, dtype=dtype))
            for operation in ["loss", "fp8_loss"] if with_fp8 and dtype == torch.bfloat16 else ["loss"]:
                yield checks.Case(operation, (*head, torch.zeros(2, dtype=torch.int64), False))


def launch_mlp_kernels(width, inner):
    """They are called directly, since the products around them would take a CPU minutes."""
    x, W_both, W_down = (
        torch.empty(shape, dtype=torch.bfloat16) for shape in [(16, width), (2, inner, width), (width, inner)]
    )
    for tile in operators.FORWARD_TILES:
        saved = operators.gate_and_hidden(x, W_both, None, x.dtype, tile)
        in_fp8 = (torch.empty_like(tensor, dtype=VALUES) for tensor in (x, W_both))
        operators.gate_and_hidden(*in_fp8, torch.empty(16, 1), x.dtype, tile)
    for tile in operators.BACKWARD_TILES:
        for unit in (None, torch.empty(())):
            operators.gate_and_up_gradients(x, W_down, *saved, unit, tile)


def launches(architecture, models):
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

    with (
        mock.patch.object(JITFunction, "run", note),
        mock.patch("longcarry.kernels.linear_attention.fused.has_warp_groups", return_value=architecture >= 90),
        mock.patch("longcarry.kernels.window_attention.fused.has_warp_groups", return_value=architecture >= 90),
    ):
        for case in recipe_cases(models, with_fp8=architecture >= 89):
            for tiles in TILES if case.operation == "window_attention" else ["large"]:
                checks.results(triton_kernels()._replace(window_attention=with_tiles(tiles)), case)
        for model in models if architecture >= 90 else []:
            launch_mlp_kernels(model.hidden_size, model.intermediate_size)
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
        # When ptxas cannot keep a chain of Hopper's matrix instructions in flight, it waits after each of them.
        "waits_for_each_product": "GMMA" in code and all("gsb0" in line for line in re.findall(r".*GMMA.*", code)),
        "loops": loop_sizes(code),
        "digest": digest(code),
    }


if __name__ == "__main__":
    architecture = int(sys.argv[1])
    for launch in launches(architecture, recipe_models(sys.argv[2:] or recipe_names())):
        print(json.dumps(resources(architecture, *launch)), flush=True)
