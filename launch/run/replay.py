"""Where each lane stood before a step of a run, from the run's log and checkpoints."""

import json
import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.data.loader.lanes import Cursor, Lane, SourceCursor
from longcarry.data.loader.mixture import Mixture
from longcarry.data.loader.replay import FirstVersionLane, LaneOf, cursor_after
from longcarry.launch.checkpoint.format import RECORD, Checkpoint, by_step, lane_file, read_checkpoint, verify
from longcarry.launch.checkpoint.stream import stream_of


class Logged(NamedTuple):
    """What a step's line says of the data."""

    tokens: int  # since the run's start, or since the mixture, the lanes or the seed last changed
    origin: int  # the run's tokens before those
    dealing: int  # the version of its rules


class StepReplay:
    """One step, in which each lane reads its tokens `begin` to `end`."""

    def __init__(self, config: Config, run_dir: Path, mixture: Mixture, step: int) -> None:
        self._config = config
        self._mixture = mixture
        self._now = stream_of(config, mixture)
        self._folder = run_dir
        whole_log = _read_log(self._folder / "metrics.jsonl")
        nearest = min(whole_log, key=lambda logged: abs(logged - step), default=None)
        self._origin = whole_log[nearest].origin if nearest else 0
        # Only the steps that had this step's data say anything about it.
        self._log = {logged: line for logged, line in whole_log.items() if line.origin == self._origin}
        self._first = min(self._log, default=1)

        own = self._own_checkpoint(step, whole_log)
        self._dealing = own.record.stream.dealing if own and step <= own.record.step else self._now.dealing
        if step in self._log:
            self._dealing = self._log[step].dealing
        parent = own.record.branched_from if own else config.checkpoint.branch_from
        if parent and step < min(whole_log, default=step + 1):
            raise UserError(f"{self._folder} is a branch, and has not logged step {step}; inspect the run that did")
        was_amended = self._first > min(whole_log, default=1)
        self._start: Checkpoint | None = None  # from which the lanes lead to the step; None for a fresh start
        self._witness: Checkpoint | None = None  # at which they must arrive, where a fresh start is only a guess
        if own and own.record.step < step:
            self._start = own
        elif source := self._folder if was_amended else parent and Path(parent).expanduser():
            found = self._where_data_began(source)
            if not (found or own):
                raise self._gone()
            self._start = found if found and found.record.stream.deals_as(self._now) else None
            self._witness = None if found else own

        is_first = step == self._first and (was_amended or not (self._start or self._witness))
        self.begin = 0 if is_first else self._tokens_after(step - 1)
        self.end = self._tokens_after(step)

    def lane(self, lane: int) -> tuple[LaneOf, Cursor]:
        """The lane, by the rules under which the step was read, and its cursor before the step."""
        if witness := self._witness:
            # One token on, since a saved cursor may stand at a span's end or at the next one's beginning.
            tokens = self._tokens_at(witness) + 1
            dealing = witness.record.stream.dealing
            if self._cursor(lane, None, dealing, tokens) != self._cursor(lane, witness, dealing, tokens):
                raise self._gone()
        return self._lane_of(lane, self._dealing), self._cursor(lane, self._start, self._dealing, self.begin)

    def _cursor(self, lane: int, start: Checkpoint | None, dealing: int, tokens: int) -> Cursor:
        """Once the lane has had so many tokens, the last of them under that version's rules."""
        in_first_version = [step for step, line in self._log.items() if line.dealing == 1]
        stream = self._now
        if dealing == 1 or (in_first_version and (start is None or start.record.stream.dealing == 1)):
            stream = stream.model_copy(update={"dealing": 1})
        cursor = (SourceCursor(),) * len(stream.sources)
        if start:
            cursor = start.record.stream.carry_over(_saved_cursor(start, lane), stream)
            if sum(place.taken for place in cursor) != self._tokens_at(start):
                raise UserError(f"{self._folder / 'metrics.jsonl'} does not agree with {start.path}")
        if stream.dealing < dealing:
            cursor = self._moved(lane, 1, cursor, self._tokens_after(max(in_first_version)))
            cursor = stream.carry_over([list(place) for place in cursor], self._now)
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
        """A lane's."""
        return (checkpoint.record.tokens - self._origin) // self._now.lanes

    def _tokens_after(self, step: int) -> int:
        """A lane's. What was logged or saved comes first, as the chunks may have changed since."""
        if self._start and step == self._start.record.step:
            return self._tokens_at(self._start)
        data = self._config.data
        near = min(self._log, key=lambda logged: abs(logged - step), default=0)
        logged = self._log[near].tokens if near else 0
        return (logged + data.tokens_through(step) - data.tokens_through(near)) // data.lanes

    def _own_checkpoint(self, step: int, whole_log: dict[int, Logged]) -> Checkpoint | None:
        """Of those that have the step's data, the last before the step, or else the first."""
        paths = by_step(self._folder / "checkpoints")
        later = [logged for logged in whole_log if logged > self._first and logged not in self._log]
        alike = [saved for saved in paths if self._first <= saved < min(later, default=math.inf)]
        if not (alike or later):
            return None
        if alike:
            own = read_checkpoint(paths[max((saved for saved in alike if saved < step), default=min(alike))])
            if own.record.stream.is_same_data(self._now):
                return own
        raise UserError(
            f"step {step} of {self._folder} was trained with other data, weights, lanes or seed. Give those that it "
            "had, if a checkpoint with them is left; or set another run_dir, to see what a new run would read"
        )

    def _where_data_began(self, folder: Path) -> Checkpoint | None:
        """The checkpoint at which the run branched or was amended, or one that leads there. None if all are gone."""
        paths = [*by_step(folder / "checkpoints").values()] or [folder] * (folder / RECORD).exists()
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


def _read_log(path: Path) -> dict[int, Logged]:
    """By step. The last line may be one that a live or a crashed job has not finished."""
    log = {}
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            values = json.loads(line) if line.strip() else {}
            if tokens := sum(value for key, value in values.items() if key.startswith("data/tokens/")):
                log[values["step"]] = Logged(tokens, values["tokens"] - tokens, values.get("dealing", 1))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{path} is damaged in line {number}; remove that line") from None
    return log


def _saved_cursor(checkpoint: Checkpoint, lane: int) -> list[list[int]]:
    verify(checkpoint, lane_file(lane))
    with safe_open(checkpoint.path / lane_file(lane), "numpy") as file:
        return file.get_tensor("cursor").tolist()
