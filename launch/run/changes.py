"""How a config differs from the run that a folder holds, and what each difference means for the run."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from longcarry.configs.explain import differences
from longcarry.configs.schema import Config
from longcarry.data.tokenizer import TokenizerRecord
from longcarry.launch.checkpoint.format import Checkpoint
from longcarry.launch.checkpoint.stream import Stream
from longcarry.launch.model_tokenizer import tokenizer_of_checkpoint

# A key in none of these three lists changes what is learned, and needs --amend. So a new key is protected by default.
# These may change at any start:
FREE = (
    "data.validation",
    "data.tokenizer",  # it only names the shards' own
    "train.steps",
    "train.micro_batch",
    "train.memory_gib",
    "train.zero",
    "train.context_parallel",
    "train.hpz",
    "train.keep_weights",
    "train.offload_state",
    "train.offload_optimizer",
    "train.compile",
    "train.cuda_graph",
    "train.kernels",
    "train.activation_checkpointing",
    "train.profile",
    "train.max_skipped_steps",
    "train.hang_minutes",
    "train.max_restarts",
    "eval",
    "checkpoint.every",
    "checkpoint.minutes",
    "checkpoint.keep",
    "checkpoint.milestones",
    "checkpoint.url",
    "log",
)
# These paths may change as long as what they hold does not:
BY_CONTENT = ("data.train", "model.init_from", "model.memories.*.file")
# These can never change, as the checkpoint would not fit another value:
FIXED = ("model", "optimizer.name", "checkpoint.branch_from")


class Changes(NamedTuple):
    """Each change is a phrase such as "optimizer.lr was 0.1 and is now 0.2"."""

    free: list[str]
    amendable: list[str]
    fixed: list[str]


def config_changes(then: Config, now: Config) -> Changes:
    changes = Changes([], [], [])
    for key, phrase in differences("", _keys(then), _keys(now)):
        if _is_under(key, (*FREE, *BY_CONTENT)):
            changes.free.append(phrase)
        elif _is_under(key, FIXED):
            changes.fixed.append(phrase)
        else:
            changes.amendable.append(phrase)
    return changes


def checkpoint_conflicts(checkpoint: Checkpoint, config: Config, new: TokenizerRecord) -> Iterator[str]:
    """The reasons, if any, why the config cannot use the checkpoint's weights and moments with the tokenizer `new`."""
    record = checkpoint.record
    paths: Any = {"init_from": True, "memories": {"__all__": {"file"}}}
    then = record.model.model_dump(mode="json", exclude=paths)
    now = config.model.model_dump(mode="json", exclude=paths)
    yield from _phrases("model", then, now)
    yield from _phrases("optimizer.name", record.optimizer, config.optimizer.name)
    old = tokenizer_of_checkpoint(checkpoint)
    if not old.gives_the_ids_of(new):
        yield f"the tokenizer was {old}, and is now {new}"


def stream_changes(then: Stream, now: Stream, config: Config) -> Iterator[str]:
    """The changes that give the run other data, or the same data in another order."""
    yield from _phrases("data.lanes", then.lanes, now.lanes)
    yield from _phrases("seed", then.seed, now.seed)
    if list(then.sources) != list(now.sources):
        yield f"the sources of data.train were {', '.join(then.sources)} and are now {', '.join(now.sources)}"
        return
    for name, source in now.sources.items():
        yield from _phrases(f"the share of {name}", then.sources[name].share, source.share)
        if source.fingerprint != then.sources[name].fingerprint:
            yield f"data.train, {config.data.train[name].path}, holds other tokens"


def _keys(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude={"run_dir"})


def _phrases(key: str, then: Any, now: Any) -> list[str]:
    return [phrase for _, phrase in differences(key, then, now)]


def _is_under(key: str, sections: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, section) or key.startswith(f"{section}.") for section in sections)
