"""Divide the lanes of the global batch among the ranks, and group each rank's lanes into micro-batches."""

from typing import NamedTuple

from longcarry.configs.errors import UserError
from longcarry.data.arithmetic import ceil_div


class Layout(NamedTuple):
    """One rank's lanes. All ranks have the same numbers of groups and rows, and filler takes the spare places."""

    groups: list[range]  # the lanes of each micro-batch
    rows: int


def assign_lanes(lanes: int, micro_batch: int, rank: int, ranks: int) -> Layout:
    if ranks > lanes:
        raise UserError(
            f"data.lanes={lanes} cannot feed {ranks} ranks: each rank needs a lane. "
            f"Use at most {lanes} ranks, or data.lanes={ranks} or more"
        )
    mine = range(lanes)[rank::ranks]
    most_lanes = ceil_div(lanes, ranks)  # that any rank has
    groups = ceil_div(most_lanes, micro_batch)
    rows = ceil_div(most_lanes, groups)  # this may be below `micro_batch`, which saves filler
    return Layout([mine[group * rows : (group + 1) * rows] for group in range(groups)], rows)
