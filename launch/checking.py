"""`longcarry check`: refuse what `train` would refuse, and print what the run would take."""

import json
import tempfile
from pathlib import Path

import torch

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config, ModelConfig
from longcarry.data.loader.layout import Layout
from longcarry.data.loader.mixture import Mixture
from longcarry.launch import plan
from longcarry.launch.corpora import open_corpora
from longcarry.launch.engine.settings import deepspeed_config
from longcarry.launch.run.decision import decide_start
from longcarry.launch.run.resume import Alone, find_checkpoint
from longcarry.launch.run.run_folder import require_usable
from longcarry.model.audit import TOLERANCE, audit
from longcarry.model.injector_checks import require_no_randomness
from longcarry.model.weights import shapes_of

SAMPLED_SPANS = 16


def check(config: Config, layout: Layout, ranks: int, amend: bool) -> None:
    require_usable(config.run_folder)
    mixture = _open_and_sample(config)
    decision = decide_start(config, mixture, find_checkpoint(config, Alone()), amend)
    print(plan.summary(config, layout, ranks, "GPUs", mixture))
    _print_needs(config, layout, ranks)
    require_no_randomness(config.model, torch.device("cpu"))
    _require_no_leak(config.model)
    print("verdict:", "\n  ".join(decision.lines))


def _open_and_sample(config: Config) -> Mixture:
    """Read a few spans from all over each corpus, so that a fault in its data shows now."""
    with tempfile.TemporaryDirectory() as scratch:
        mixture, held_out = open_corpora(config, Path(scratch))
        corpora = [part.corpus for part in mixture.parts] + list(held_out.values())
        for corpus in corpora:
            spans = {corpus.spans * number // SAMPLED_SPANS for number in range(SAMPLED_SPANS)}
            for span in spans:
                corpus.documents(span)
    return mixture


def _print_needs(config: Config, layout: Layout, ranks: int) -> None:
    if config.train.micro_batch == "auto":
        print("train.micro_batch=auto is measured when the run starts; these figures are for one lane a pass")
    rows = ranks * len(layout.groups) * layout.rows
    if rows > config.data.lanes:
        filler = 1 - config.data.lanes / rows
        print(f"filler: {filler:.0%} of all rows; none if data.lanes is a multiple of {ranks * layout.rows}")
    shapes = shapes_of(config.model)
    memory = plan.memory(config, shapes, ranks)
    memory["activations"] = plan.working_memory(config, shapes, ranks)
    print(f"memory a GPU: {_size(sum(memory.values()))}")
    for part, size in memory.items():
        print(f"  {part:<22}{_size(size):>10}")
    print(f"traffic a step: {_size(plan.traffic(config, shapes, ranks))} from each GPU")
    print(f"checkpoint: up to {_size(plan.checkpoint_size(config, shapes))}")
    print(f"DeepSpeed config: {json.dumps(deepspeed_config(config, layout.rows), indent=2)}")


def _require_no_leak(model: ModelConfig) -> None:
    torch.set_num_threads(1)  # more threads only slow a model this small, and a login node is shared
    broken = []
    for guarantee, error in audit(model).items():
        holds = error < TOLERANCE
        print(f"{guarantee}: {'holds' if holds else 'BROKEN'} (error {error:.0e} on a reduced model)")
        if not holds:
            broken.append(guarantee)
    if broken:
        raise UserError(f"the model leaks: it is not {' or '.join(broken)}")


def _size(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
