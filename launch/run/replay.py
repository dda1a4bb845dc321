"""Work out where each lane stood before a step of a run, so that `longcarry inspect --step` can show its text.

The lanes are moved forward from the last checkpoint before the step, or from the start of the run. The run's log says
how many tokens lie in between, and which version of the rules dealt them.
"""

import json
import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.data.loader.lanes import Cursor, Lane
from longcarry.data.loader.mixture import Mixture
from longcarry.data.loader.replay import FirstVersionLane, LaneOf, cursor_after
from longcarry.data.loader.source_reader import SourceCursor
from longcarry.launch.checkpoint.format import RECORD, Checkpoint, by_step, lane_file, read_checkpoint, verify
from longcarry.launch.checkpoint.stream import stream_of


class Logged(NamedTuple):
    """What a step's line in metrics.jsonl says about the data."""

    tokens: int  # since the run's start, or since the mixture, the lanes or the seed last changed
    origin: int  # the run's tokens before those
    dealing: int  # the version of the rules by which the data was divided among the lanes


class StepReplay:
    """One step, in which each lane reads its tokens `begin` to `end`."""

    def __init__(self, config: Config, run_dir: Path, mixture: Mixture, step: int) -> None:
        self._config = config
        self._mixture = mixture
        self._now = stream_of(config, mixture)
        self._folder = run_dir
        whole_log = _read_log(self._folder / "metrics.jsonl")
        nearest = _nearest(whole_log, step)
        self._origin = whole_log[nearest].origin if nearest else 0
        # Only the steps that had this step's data say anything about it.
        self._log = {logged: line for logged, line in whole_log.items() if line.origin == self._origin}
        self._first = min(self._log, default=1)

        own = self._own_checkpoint(step, whole_log)
        self._dealing = self._dealing_of(step, own)
        parent = own.record.branched_from if own else config.checkpoint.branch_from
        if parent and (not whole_log or step < min(whole_log)):
            raise UserError(f"{self._folder} is a branch, and has not logged step {step}; inspect the run that did")
        was_amended = self._first > min(whole_log, default=1)

        # The checkpoint that the lanes are moved forward from. None means that they start afresh.
        self._start: Checkpoint | None = None
        # Where a fresh start is only a guess, the lanes must arrive at this checkpoint to confirm it.
        self._must_reach: Checkpoint | None = None
        if own and own.record.step < step:
            self._start = own
        elif was_amended:
            self._start_where_data_began(self._folder, own)
        elif parent:
            self._start_where_data_began(Path(parent).expanduser(), own)

        counts_from_zero = was_amended or not (self._start or self._must_reach)
        self.begin = 0 if step == self._first and counts_from_zero else self._tokens_after(step - 1)
        self.end = self._tokens_after(step)

    def _dealing_of(self, step: int, own: Checkpoint | None) -> int:
        if step in self._log:
            return self._log[step].dealing
        if own and step <= own.record.step:
            return own.record.stream.dealing
        return self._now.dealing

    def _start_where_data_began(self, folder: Path, own: Checkpoint | None) -> None:
        found = self._where_data_began(folder)
        if found is None:
            if own is None:
                raise self._gone()
            self._must_reach = own
        elif found.record.stream.has_same_lanes_and_seed(self._now):
            self._start = found

    def lane(self, lane: int) -> tuple[LaneOf, Cursor]:
        """Returns how to build the lane under the rules that the step was read by, and its cursor before the step."""
        if target := self._must_reach:
            # Compare one token later, since a saved cursor may stand at a span's end or at the next one's beginning.
            tokens = self._tokens_at(target) + 1
            dealing = target.record.stream.dealing
            if self._cursor(lane, None, dealing, tokens) != self._cursor(lane, target, dealing, tokens):
                raise self._gone()
        return self._lane_of(lane, self._dealing), self._cursor(lane, self._start, self._dealing, self.begin)

    def _cursor(self, lane: int, start: Checkpoint | None, dealing: int, tokens: int) -> Cursor:
        """The cursor once the lane has read `tokens` tokens, the last of them under the rules of version `dealing`."""
        in_first_version = [step for step, line in self._log.items() if line.dealing == 1]
        stream = self._now
        may_begin_in_first_version = start is None or start.record.stream.dealing == 1
        if dealing == 1 or (in_first_version and may_begin_in_first_version):
            stream = stream.model_copy(update={"dealing": 1})
        cursor = (SourceCursor(),) * len(stream.sources)
        if start:
            cursor = start.record.stream.convert_cursor(_saved_cursor(start, lane), stream)
            if sum(place.taken for place in cursor) != self._tokens_at(start):
                raise UserError(f"{self._folder / 'metrics.jsonl'} does not agree with {start.path}")
        if stream.dealing < dealing:
            cursor = self._moved(lane, 1, cursor, self._tokens_after(max(in_first_version)))
            cursor = stream.convert_cursor([list(place) for place in cursor], self._now)
        return self._moved(lane, dealing, cursor, tokens)

    def _moved(self, lane: int, dealing: int, cursor: Cursor, tokens: int) -> Cursor:
        known = sum(place.taken for place in cursor)
        if known > tokens:
            raise UserError(f"{self._folder / 'metrics.jsonl'} does not agree with the run's checkpoints")
        return cursor_after(self._mixture, self._lane_of(lane, dealing), cursor, tokens - known)

    def _lane_of(self, lane: int, dealing: int) -> LaneOf:
        kind = FirstVersionLane if dealing == 1 else Lane
        return partial(kind, lane=lane, lanes=self._now.lanes, seed=self._now.seed)

    def _tokens_at(self, checkpoint: Checkpoint) -> int:
        """The tokens that one lane had read when the checkpoint was saved."""
        return (checkpoint.record.tokens - self._origin) // self._now.lanes

    def _tokens_after(self, step: int) -> int:
        """The tokens that one lane had read after a step.

        What was logged or saved is trusted over the config, because the chunks may have been changed since.
        """
        if self._start and step == self._start.record.step:
            return self._tokens_at(self._start)
        data = self._config.data
        near = _nearest(self._log, step)
        logged = self._log[near].tokens if near else 0
        return (logged + data.tokens_through(step) - data.tokens_through(near)) // data.lanes

    def _own_checkpoint(self, step: int, whole_log: dict[int, Logged]) -> Checkpoint | None:
        """Among the run's checkpoints that have the step's data, the last one before the step, or else the first."""
        paths = by_step(self._folder / "checkpoints")
        # The steps that were trained after the data was changed again.
        later = [logged for logged in whole_log if logged > self._first and logged not in self._log]
        next_change = min(later, default=math.inf)
        alike = [saved for saved in paths if self._first <= saved < next_change]
        if not (alike or later):
            return None
        if alike:
            before = [saved for saved in alike if saved < step]
            own = read_checkpoint(paths[max(before) if before else min(alike)])
            if own.record.stream.is_same_data(self._now):
                return own
        raise UserError(
            f"step {step} of {self._folder} was trained with other data, weights, lanes or seed. Give those that it "
            "had, if a checkpoint with them is left; or set another run_dir, to see what a new run would read"
        )

    def _where_data_began(self, folder: Path) -> Checkpoint | None:
        """The checkpoint at which the run branched or was amended, or one that leads there. None if all are gone."""
        paths = list(by_step(folder / "checkpoints").values())
        if not paths and (folder / RECORD).exists():  # the folder is itself a checkpoint
            paths = [folder]
        for path in reversed(paths):
            checkpoint = read_checkpoint(path)
            record = checkpoint.record
            if record.step >= self._first:
                continue
            if record.tokens == self._origin:
                return checkpoint
            # With the same data any earlier checkpoint leads there, unless a migration may lie between.
            is_direct = record.step == self._first - 1 or record.stream.dealing == self._log[self._first].dealing
            if record.stream.is_same_data(self._now) and record.tokens > self._origin and is_direct:
                return checkpoint
        return None

    def _gone(self) -> UserError:
        return UserError(
            f"{self._folder} branched or was amended at step {self._first - 1}, and that checkpoint is gone; "
            "without it, only steps after a later checkpoint can be shown"
        )


def _nearest(log: dict[int, Logged], step: int) -> int:
    """The logged step that is nearest to `step`, or 0 if the log is empty."""
    return min(log, key=lambda logged: abs(logged - step), default=0)


def _read_log(path: Path) -> dict[int, Logged]:
    """The lines of metrics.jsonl by step."""
    if not path.exists():
        return {}
    # What follows the last newline is a line that a live or a crashed job has not finished.
    *lines, _ = path.read_bytes().split(b"\n")
    log = {}
    for number, line in enumerate(lines, 1):
        try:
            values = json.loads(line) if line.strip() else {}
            tokens = sum(value for key, value in values.items() if key.startswith("data/tokens/"))
            if tokens:
                log[values["step"]] = Logged(tokens, values["tokens"] - tokens, values.get("dealing", 1))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{path} is damaged in line {number}; remove that line") from None
    return log


def _saved_cursor(checkpoint: Checkpoint, lane: int) -> list[list[int]]:
    verify(checkpoint, lane_file(lane))
    with safe_open(checkpoint.path / lane_file(lane), "numpy") as file:
        return file.get_tensor("cursor").tolist()
