"""What the null GPU lacks, supplied from outside the product: values, and every rank but the first."""

import json
import os
import zlib
from functools import wraps

import numpy as np
import torch
import torch.distributed as dist
from deepspeed.runtime import bf16_optimizer
from deepspeed.runtime.zero import stage3, stage_1_and_2

from longcarry.kernels import candidates, checks
from longcarry.launch.checkpoint import saver
from longcarry.launch.checkpoint.format import folder_name, optimizer_file, weight_file
from longcarry.launch.trainer import loop, proof, ring_check
from longcarry.model import replay, weights
from tests.cuda.sources import write_hollow, write_zeros

HEADER_ROOM = 2**17  # past this, a file of the null GPU's tensors is all zeros


def around(owner, name):
    """Replace `owner.name` by the decorated function, which gets the original as its first argument."""

    def install(replacement):
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(lambda *given, **options: replacement(original, *given, **options)))

    return install


def for_values():
    """Each check of a value still runs, but its result is replaced by a pass. Costly values on the host are skipped."""
    for module in (bf16_optimizer, stage_1_and_2, stage3):
        around(module, "is_invalid_grad_norm")(lambda judge, norm: judge(norm) and False)
    for module in (checks, proof, replay, ring_check):
        around(module, "relative_error")(lambda measure, *pair: min(measure(*pair), 0.0))

    around(candidates, "worst_piece")(lambda measure, *pair: min(measure(*pair), 0.0))

    def gather(values, value):
        values[:] = [value] * len(values)

    dist.all_gather_object = gather  # Python's objects would travel through the device's memory
    dist.broadcast_object_list = lambda values: None
    torch.nn.init.kaiming_uniform_ = lambda tensor, **_: tensor
    weights.initial_weight = lambda model, seed, name, shape: torch.empty(tuple(shape))

    @around(saver, "write_durably")
    def write_sparsely(write, path, data):
        if len(data) > 2**20 and not np.frombuffer(data, np.uint8)[HEADER_ROOM:].max():
            write_hollow(path, data[:HEADER_ROOM], len(data))
        else:
            write(path, data)


def for_other_ranks():
    """Stand in for the other ranks: they agree with the first on everything, and write their share of a checkpoint."""
    size = int(os.environ["WORLD_SIZE"])
    if size == 1:
        return
    store = dist.HashStore()
    for rank in range(1, size):
        store.set(f"longcarry/cuda-fault/{rank}", "")
    dist.rendezvous = lambda *_, **__: iter([(store, 0, size)])

    @around(loop.Trainer, "_save")
    def save_with_the_others(save, trainer):
        save(trainer)
        files = _write_missing_files(trainer)
        for rank in range(1, size):
            trainer.engine.ranks.store.set(f"{trainer.saver._job}/{trainer.train_state.step}/{rank}", json.dumps(files))
            files = {}


def _write_missing_files(trainer):
    """Write the files that the first rank has not, as links to one file for each shape. Returns their checksums."""
    engine = trainer.engine
    engine.ranks.store.wait([f"{trainer.saver._job}/{trainer.train_state.step}/0"])
    folder = trainer.saver.folder / f".partial-{folder_name(trainer.train_state.step)}"
    originals = {}
    checksums = {}
    for name, shape in engine.shapes.items():
        for file, slots in ((weight_file(name), ("weight",)), (optimizer_file(name), engine.moments_of(name))):
            if not slots or (folder / file).exists():
                continue
            if (slots, shape) not in originals:
                originals[slots, shape] = file
                checksums[file] = _write_zeros(folder / file, slots, shape)
            else:
                (folder / file).hardlink_to(folder / originals[slots, shape])
                checksums[file] = checksums[originals[slots, shape]]
    return checksums


def _write_zeros(path, slots, shape):
    beginning = write_zeros(path, dict.fromkeys(slots, shape))
    return zlib.crc32(bytes(path.stat().st_size - len(beginning)), zlib.crc32(beginning))
