"""Check a config and its data without a GPU, and show what `train` would do and take."""

import argparse
import json
import tempfile
from pathlib import Path

from longcarry.configs.errors import UserError
from longcarry.data.loader.layout import assign_lanes
from longcarry.launch.arguments import add_amend, add_config, add_trust_code, positive, read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_amend(parser)
    add_trust_code(parser)
    parser.add_argument("--gpus", metavar="N", type=positive, default=1, help="in the whole job (%(default)s)")


def run(options: argparse.Namespace) -> None:
    config = read_config(options.config, options.overrides, options.trust_code)
    config.model.require_code_has_run()
    ranks = options.gpus
    layout = assign_lanes(config.data.lanes, config.train.first_micro_batch, 0, ranks)

    import torch

    from longcarry.launch import plan
    from longcarry.launch.corpora import open_corpora
    from longcarry.launch.engine.settings import deepspeed_config
    from longcarry.launch.run.decision import decide_start
    from longcarry.launch.run.resume import Alone, find_checkpoint
    from longcarry.launch.run.run_folder import require_usable
    from longcarry.model.audit import TOLERANCE, audit
    from longcarry.model.weights import shapes_of

    require_usable(config.run_folder)
    with tempfile.TemporaryDirectory() as scratch:
        mixture, held_out = open_corpora(config, Path(scratch))
        for opened in (*(part.corpus for part in mixture.parts), *held_out.values()):
            for span in {opened.spans * part // 16 for part in range(16)}:
                opened.documents(span)
    verdict = decide_start(config, mixture, find_checkpoint(config, Alone()), options.amend)
    shapes = shapes_of(config.model)
    memory = plan.memory(config, shapes, ranks) | {"activations": plan.working_memory(config, shapes, ranks)}
    print(plan.summary(config, layout, ranks, "GPUs", mixture))
    if config.train.micro_batch == "auto":
        print("train.micro_batch=auto is measured when the run starts; these figures are for one lane a pass")
    if filler := 1 - config.data.lanes / (ranks * len(layout.groups) * layout.rows):
        print(f"filler: {filler:.0%} of all rows; none if data.lanes is a multiple of {ranks * layout.rows}")
    print(f"memory a GPU: {_size(sum(memory.values()))}")
    for part, size in memory.items():
        print(f"  {part:<22}{_size(size):>10}")
    print(f"traffic a step: {_size(plan.traffic(config, shapes, ranks))} from each GPU")
    print(f"checkpoint: up to {_size(plan.checkpoint_size(config, shapes))}")
    print(f"DeepSpeed config: {json.dumps(deepspeed_config(config, layout.rows), indent=2)}")
    torch.set_num_threads(1)  # more only slow a model this small, and a login node is shared
    errors = audit(config.model)
    for guarantee, error in errors.items():
        print(f"{guarantee}: {'holds' if error < TOLERANCE else 'BROKEN'} (error {error:.0e} on a reduced model)")
    if broken := [guarantee for guarantee, error in errors.items() if error >= TOLERANCE]:
        raise UserError(f"the model leaks: it is not {' or '.join(broken)}")
    print("verdict:", "\n  ".join(verdict.lines))


def _size(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
