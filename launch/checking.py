"""`longcarry check`: refuse what `train` would refuse, and print what the run would take."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config, ModelConfig
from longcarry.data.loader.mixture import Mixture
from longcarry.launch.absent import absent_sources, without_absent_sources
from longcarry.launch.corpora import open_corpora
from longcarry.launch.engine.settings import deepspeed_config
from longcarry.launch.model_tokenizer import tokenizer_of_checkpoint
from longcarry.launch.plan import report
from longcarry.launch.plan.choice import best_work
from longcarry.launch.plan.cluster import Cluster
from longcarry.launch.plan.forecast import Forecast, forecast
from longcarry.launch.plan.summary import data_lines, parameters_line, summary
from longcarry.launch.plan.work import work_of
from longcarry.launch.run.decision import decide_start, require_can_branch
from longcarry.launch.run.history import read_history
from longcarry.launch.run.resume import Alone, find_checkpoint
from longcarry.launch.run.run_folder import require_nothing_in_the_way, require_usable
from longcarry.launch.saved import check_source
from longcarry.model.audit import TOLERANCE, audit
from longcarry.model.injector_checks import require_no_randomness, require_splittable
from longcarry.model.weights import first_weights

SAMPLED_SPANS = 16
CHOSEN_KEYS = ("zero", "hpz", "keep_weights", "offload_state")


def check(config: Config, job_sizes: Sequence[int], cluster: Cluster, document: int, amend: bool) -> None:
    """`job_sizes` are numbers of GPUs, and `document` is the length that the calculated times assume."""
    require_usable(config.run_folder)
    if absent := absent_sources(config.data):
        mixture = None
        verdict = _verdict_without_shards(config, absent)
    else:
        mixture = _open_and_sample(config)
        verdict = decide_start(config, mixture, find_checkpoint(config, Alone()), amend).lines

    forecasts = [forecast(best_work(work_of(config, ranks), cluster), cluster, document) for ranks in job_sizes]
    if any(plan.work.layout.split.ranks > 1 for plan in forecasts):
        require_splittable(config.model)
    if config.train.micro_batch == "auto":
        print("train.micro_batch=auto is measured when the run starts; these figures are for one lane a pass")
    if len(forecasts) == 1:
        _print_in_full(config, mixture, forecasts[0], cluster, document)
    else:
        print(parameters_line(config), data_lines(config, mixture), report.assumptions(cluster, document), sep="\n")
        print(*report.table(forecasts), report.disk_line(forecasts[0]), sep="\n")
    require_no_randomness(config.model, torch.device("cpu"))
    _require_no_leak(config.model)
    print("verdict:", "\n  ".join(verdict))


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


def _verdict_without_shards(config: Config, absent: list[str]) -> list[str]:
    """Refuse all that can be refused without the `absent` sources."""
    run_dir = config.run_folder
    checkpoint = find_checkpoint(config, Alone())
    if read_history(run_dir) or (checkpoint and checkpoint.belongs_to(run_dir)):
        raise UserError(
            f"{run_dir} holds a run, which cannot go on without its shards: {'; '.join(absent)}. "
            "To plan another run, give it a run_dir of its own"
        )
    require_nothing_in_the_way(run_dir)
    present = without_absent_sources(config.data)
    mixture = _open_and_sample(config.model_copy(update={"data": present})) if present else None
    if checkpoint:
        # Shards that are yet to be made are taken to have the checkpoint's tokenizer.
        require_can_branch(checkpoint, config, mixture.tokenizer if mixture else tokenizer_of_checkpoint(checkpoint))
    elif mixture:
        check_source(config.model, mixture.tokenizer)
    else:
        first_weights(config.model, config.seed)  # which fetches and checks any trained model
    return [
        "nothing is refused so far, but train cannot start until there are shards",
        *absent,
        "NOT CHECKED: those shards, whether their tokenizer suits the model, and the epochs and repeats",
    ]


def _print_in_full(given: Config, mixture: Mixture | None, plan: Forecast, cluster: Cluster, document: int) -> None:
    work = plan.work
    print(summary(work.config, work.layout, work.ranks, "GPUs", mixture))
    print(report.assumptions(cluster, document))
    chosen = work.config.train.model_dump(include=set(CHOSEN_KEYS))
    open_keys = [key for key in CHOSEN_KEYS if chosen[key] != getattr(given.train, key)]
    if open_keys:
        print("chosen:", *(f"train.{key}={json.dumps(chosen[key])}" for key in open_keys))
    print(*report.in_full(plan, cluster), sep="\n")
    print(f"DeepSpeed config: {json.dumps(deepspeed_config(work.config, work.layout.rows), indent=2)}")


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
