"""Context parallelism: how a ring of ranks shares the tokens that its lanes have in a step.

The ring reads some chunks of a lane at once, which is a round, and each of its ranks takes an equal piece of that.
"""

import math
from typing import NamedTuple

from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.data.arithmetic import ceil_div

FP8_MULTIPLE = 16


class Split(NamedTuple):
    """By default a rank is a ring of its own, and a round is a chunk."""

    ranks: int = 1  # in the ring
    place: int = 0  # of this rank in it
    chunks: int = 1  # in a round

    @property
    def pieces(self) -> int:
        """Of a chunk."""
        return self.ranks // self.chunks

    @property
    def begins_a_chunk(self) -> bool:
        return self.place % self.pieces == 0

    def stops_gradient(self, carry: str) -> bool:
        """Whether the borders between the ring's ranks are cuts that `train.carry` lets no gradient cross."""
        return carry != "exact" and self.pieces == 1

    def length(self, chunk: int) -> int:
        """The tokens of a rank's piece, which is the sequence length of its passes."""
        return chunk // self.pieces

    def rounds(self, chunks: int) -> int:
        return chunks // self.chunks


def split_of(config: Config, rank: int, ranks: int) -> Split:
    size = config.train.context_parallel or _chosen_size(config, ranks)
    if fault := _fault(config, size, ranks):
        raise UserError(f"train.context_parallel={size} does not fit: {fault}")
    return Split(size, rank % size, _chunks_in_a_round(config, size))


def pass_length(config: Config, ranks: int) -> int:
    return split_of(config, 0, ranks).length(config.data.chunk)


def _chunks_in_a_round(config: Config, size: int) -> int:
    """As many as give each rank a whole chunk, if every step's chunks allow that."""
    data = config.data
    chunks = math.gcd(size, data.chunks_per_step, *(chunks for _, chunks in data.ramp))
    # Where cuts stop the gradient, all borders between the ring's ranks must be cuts, or none.
    return chunks if config.train.carry == "exact" or chunks == size else 1


def _fault(config: Config, size: int, ranks: int) -> str | None:
    data = config.data
    if ranks % size:
        return f"it must divide the {ranks} ranks"
    if ranks // size > data.lanes:
        return f"data.lanes={data.lanes} cannot feed {ranks // size} rings; raise either key"
    pieces = Split(size, chunks=_chunks_in_a_round(config, size)).pieces
    multiple = pieces * FP8_MULTIPLE if config.train.fp8 else pieces
    if data.chunk % multiple:
        return f"data.chunks_per_step must be a multiple of {size}, or data.chunk a multiple of {multiple}"
    return None


def _chosen_size(config: Config, ranks: int) -> int:
    """1 while each rank can have a lane. Beyond that, the smallest ring among those that need the least filler."""
    lanes = config.data.lanes
    if ranks <= lanes:
        return 1
    sizes = [size for size in range(2, ranks + 1) if not _fault(config, size, ranks)]
    if not sizes:
        raise UserError(
            f"{ranks} ranks cannot share data.lanes={lanes} evenly. Use at most {lanes} ranks, or more lanes; or else "
            f"{_fault(config, ranks, ranks)}"
        )

    def rows_in_all(size: int) -> int:
        rings = ranks // size
        return rings * ceil_div(lanes, rings)

    return min(sizes, key=rows_in_all)
