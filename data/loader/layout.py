"""Divide the lanes of the global batch among the ranks, and group each rank's lanes into micro-batches."""

from typing import NamedTuple

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.data.arithmetic import ceil_div
from longcarry.data.loader.split import Split, split_of


class Layout(NamedTuple):
    """One rank's lanes. All ranks have the same numbers of groups and rows, and filler takes the spare places."""

    groups: list[range]  # the lanes of each micro-batch
    rows: int
    split: Split = Split()

    def unshared(self) -> "Layout":
        """The layout in which a ring's lanes belong to its first rank alone, as their state does."""
        groups = self.groups if self.split.place == 0 else [range(0)] * len(self.groups)
        return Layout(groups, self.rows)


def layout_of(config: Config, rank: int, ranks: int, micro_batch: int | None = None) -> Layout:
    """A training rank's layout. All ranks of a ring have the same lanes."""
    split = split_of(config, rank, ranks)
    rows = micro_batch or config.train.first_micro_batch
    return assign_lanes(config.data.lanes, rows, rank // split.ranks, ranks // split.ranks)._replace(split=split)


def assign_lanes(lanes: int, micro_batch: int, rank: int, ranks: int) -> Layout:
    if ranks > lanes:
        raise UserError(f"{lanes} lanes cannot feed {ranks} ranks. Use at most {lanes} ranks, or {ranks} lanes or more")
    mine = range(lanes)[rank::ranks]
    most_lanes = ceil_div(lanes, ranks)  # that any rank has
    groups = ceil_div(most_lanes, micro_batch)
    rows = ceil_div(most_lanes, groups)  # this may be below `micro_batch`, which saves filler
    return Layout([mine[group * rows : (group + 1) * rows] for group in range(groups)], rows)
