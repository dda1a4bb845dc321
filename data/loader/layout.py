"""How lanes are lent to ranks and grouped into micro-batches."""

from typing import NamedTuple

from longcarry.configs.errors import UserError


class Layout(NamedTuple):
    """One rank's share. Every rank has as many groups, and every micro-batch as many rows, so filler pads both."""

    groups: list[range]  # the lanes of each micro-batch
    rows: int


def assign_lanes(lanes: int, micro_batch: int, rank: int, ranks: int) -> Layout:
    if ranks > lanes:
        raise UserError(
            f"data.lanes={lanes} cannot feed {ranks} ranks: each rank needs a lane. "
            f"Use at most {lanes} ranks, or data.lanes={ranks} or more"
        )
    mine, most = range(lanes)[rank::ranks], -(-lanes // ranks)
    groups = -(-most // micro_batch)
    rows = -(-most // groups)  # no more filler than it takes
    return Layout([mine[group * rows : (group + 1) * rows] for group in range(groups)], rows)
