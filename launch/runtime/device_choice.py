"""Let the GPU choose among rival kernels, and remember what it chose."""

import hashlib
import json
import math
import os
from importlib.metadata import version
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError

from longcarry.configs.errors import UserError
from longcarry.configs.files import write_atomically
from longcarry.configs.schema import Config
from longcarry.data.loader.split import pass_length
from longcarry.kernels.candidates import Trial, candidates, is_distinct
from longcarry.kernels.checks import full_size_case
from longcarry.launch.runtime.precision import DTYPES
from longcarry.launch.runtime.ranks import Ranks

Choices = dict[str, str]  # for each operation, the name of a candidate

TRIAL_TOKENS = 16_384  # These fill any GPU, and more would only cost the fp32 reference memory.
RUN_FILE = "kernels.json"
BY_GPU = TypeAdapter(dict[str, Choices])


def gpus_of(ranks: Ranks) -> str:
    """The kinds of GPU in the job, and their compilers. All ranks must call it together."""
    own = f"{torch.cuda.get_device_name(ranks.device)}, torch {torch.__version__}, Triton {version('triton')}"
    return " and ".join(sorted(set(ranks.gather(own))))


def choose(config: Config, gpus: str, compiled: bool, ranks: Ranks) -> Choices:
    """The run's earlier choices on these GPUs, or else the fastest candidates. All ranks must call it together."""
    operations = ["window_attention"]
    if config.train.precision == "bf16":
        operations.append("fp8_mlp" if config.train.fp8 else "mlp")
    kept = ranks.on_rank_zero(lambda: _kept_by_run(config.run_folder).get(gpus, {}))
    choices = {}
    for operation in operations:
        name = kept.get(operation, "")
        if name not in candidates(operation):
            name = _remembered_or_fastest(operation, config, gpus, compiled, ranks)
        ranks.say(f"kernels: {operation}: {name}")
        choices[operation] = name
    return choices


def keep_for_run(run_dir: Path, gpus: str, choices: Choices) -> None:
    """Rivals round differently, so only with the same choices does a restart repeat a run to the bit."""
    by_gpu = _kept_by_run(run_dir)
    by_gpu[gpus] = by_gpu.get(gpus, {}) | choices
    write_atomically(run_dir / RUN_FILE, BY_GPU.dump_json(by_gpu, indent=1))


def _kept_by_run(run_dir: Path) -> dict[str, Choices]:
    path = run_dir / RUN_FILE
    if not path.exists():
        return {}
    try:
        return BY_GPU.validate_json(path.read_bytes())
    except ValidationError:
        raise UserError(f"{path} is damaged; delete it, and the GPU chooses its kernels anew") from None


def _remembered_or_fastest(operation: str, config: Config, gpus: str, compiled: bool, ranks: Ranks) -> str:
    path = _memory_of(operation, config, gpus, compiled, pass_length(config, ranks.size))
    if remembered := ranks.on_rank_zero(lambda: path.read_text() if path.exists() else None):
        return remembered
    name = _fastest(operation, config, compiled, ranks)
    if ranks.is_first:
        write_atomically(path, name.encode())
    return name


def _memory_of(operation: str, config: Config, gpus: str, compiled: bool, length: int) -> Path:
    """A file beside the compiled kernels, named for all that a trial depends on."""
    model = config.model
    widths = [model.hidden_size, model.intermediate_size, model.num_attention_heads, model.num_key_value_heads]
    work = [config.train.first_micro_batch, length, model.window, model.softcap, config.train.precision]
    key = json.dumps([gpus, operation, compiled, list(candidates(operation)), widths, work])
    return Path(os.environ["TRITON_CACHE_DIR"], "longcarry-choices", hashlib.sha256(key.encode()).hexdigest())


def _fastest(operation: str, config: Config, compiled: bool, ranks: Ranks) -> str:
    """A step waits for its slowest rank, so a candidate's time is its longest. It must be right on every rank."""
    chunk = pass_length(config, ranks.size)
    rows = min(config.train.first_micro_batch, math.ceil(TRIAL_TOKENS / chunk))
    case = full_size_case(operation, config.model, DTYPES[config.train.precision], ranks.device, rows, chunk)
    trial = Trial(case, compiled)
    seconds = {}
    for name, candidate in candidates(operation).items():
        if not any(ranks.gather(is_distinct(name, case))):
            continue
        ranks.say(f"kernels: trial of {operation}: {name}")  # first, so that the log names one that crashes
        by_place = ranks.by_place(trial.outcome(candidate))
        if faults := [f"on {place} it {outcome}" for place, outcome in by_place.items() if isinstance(outcome, str)]:
            ranks.say(f"  out, because {faults[0]}")
            continue
        seconds[name] = max(map(float, by_place.values()))
        ranks.say(f"  {1000 * seconds[name]:.3f} ms")
    if not seconds:
        raise UserError(
            f"no candidate for {operation} works here, as the lines above say. Leave out a node that is wrong alone, "
            "or try another release of torch; train.kernels=portable runs anywhere, more slowly"
        )
    return min(seconds, key=seconds.__getitem__)
