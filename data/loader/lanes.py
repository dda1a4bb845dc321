"""A lane is one row of the global batch, which persists from step to step.

This is where documents are packed: a lane lays them end to end, each closed by one EOS, with no padding.
"""

from collections.abc import Iterator

import numpy as np

from longcarry.data.loader.mixture import Mixture
from longcarry.data.loader.mixture_schedule import MixtureSchedule
from longcarry.data.loader.samplers import RoundRobinSampler, Sampler, for_evaluation, for_training
from longcarry.data.loader.source_reader import Excerpt, SourceCursor, SourceReader
from longcarry.data.shards.long_documents import Document

MASKED = -100  # the target of a token that does not count in the loss

type Cursor = tuple[SourceCursor, ...]  # one for each source of the mixture

# Consecutive tokens of one document, as a lane takes them: their source, their excerpt, the position of the first in
# the document, their number, and whether the model's state is reset before them. A plain tuple is quickest to make.
type Piece = tuple[SourceReader, Excerpt, int, int, bool]


class Lane:
    def __init__(
        self,
        mixture: Mixture,
        lane: int,
        lanes: int,
        seed: int,
        cursor: Cursor | None = None,
        held_out: bool = False,
        limit: int | None = None,
    ) -> None:
        """A `held_out` lane ends after one epoch, and opens with a lone EOS so that every token is a target once.

        `limit` is the most tokens that will be read from a held-out lane.
        """
        self.lane = lane
        self.readers = []
        for part, source_cursor in zip(mixture.parts, cursor or fresh_cursor(mixture), strict=True):
            sampler: Sampler
            if held_out:
                sampler = for_evaluation(part.corpus, lanes, limit)
            elif source_cursor.round_robin:
                sampler = RoundRobinSampler(part.corpus, lanes, seed)
            else:
                sampler = for_training(part.corpus, lanes, seed)
            self.readers.append(SourceReader(sampler, lane, source_cursor))
        self._eos = mixture.tokenizer.eos_id
        earlier = [reader.initial.earlier for reader in self.readers]
        self._schedule = MixtureSchedule(mixture, lane, lanes, earlier) if len(self.readers) > 1 else None

    @property
    def cursor(self) -> Cursor:
        return tuple(reader.cursor for reader in self.readers)

    def advance(self, tokens: int) -> Iterator[Piece]:
        """Move on by so many tokens, and yield the pieces of documents that make them up."""
        while tokens:
            reader, allowed = self._next_source()
            excerpt = reader.excerpt()
            if excerpt is None:
                return
            first = excerpt.begin + reader.token
            rest = excerpt.end - first
            size = allowed or rest
            if size > tokens:  # this is quicker than `min`, and the loop sets the loader's speed
                size = tokens
            is_start = reader.token == 0 or reader.waiting
            reader.waiting = False
            reader.taken += size
            if size == rest:
                reader.document += 1
                reader.token = 0
            else:
                reader.token += size
            tokens -= size
            yield reader, excerpt, first, size, is_start

    def read(self, tokens: np.ndarray, starts: np.ndarray, targets: np.ndarray) -> None:
        """Fill three rows with the next chunk. Whatever lies past a held-out lane's end is left as it is.

        A target is the document's next token, even if another chunk or another lane reads that. The target of an EOS
        is the next document's first token.
        """
        filled = 0
        start_positions = []
        other_targets: dict[int, int] = {}  # by position, where the target is not the lane's next token
        for reader, excerpt, first, size, is_start in self.advance(len(tokens)):
            document = excerpt.document
            is_packed = reader.corpus.is_packed
            if is_start:
                start_positions.append(filled)
                if filled > 0 and (first > 0 or is_packed):  # an EOS cannot predict the middle of a document
                    other_targets.setdefault(filled - 1, MASKED)
            if is_packed:
                start_positions += [filled + offset for offset in self._starts_inside(document, first, size)]
            end = filled + size
            if first + size > len(document):  # the piece ends with the document's EOS
                tokens[filled : end - 1] = document[first:]
                tokens[end - 1] = self._eos
            else:
                tokens[filled:end] = document[first : first + size]
                other_targets[end - 1] = self._token_at(reader, document, first + size)
            filled = end
        if filled == 0:
            return
        starts[:filled] = False
        starts[start_positions] = True
        targets[: filled - 1] = tokens[1:filled]
        targets[filled - 1] = self._next_documents_first_token()
        for position, target in other_targets.items():
            targets[position] = target

    def _starts_inside(self, packed: Document, first: int, size: int) -> list[int]:
        """A packed sequence holds its own EOS ids. Return the offsets in the piece of the tokens that follow one."""
        begin = max(0, first - 1)
        eos_positions = begin + np.flatnonzero(packed[begin : first + size - 1] == self._eos)
        return (eos_positions + 1 - first).tolist()

    def _token_at(self, reader: SourceReader, document: Document, position: int) -> int:
        if position < len(document):
            return int(document[position : position + 1][0])  # a long document can only be sliced
        return MASKED if reader.corpus.is_packed else self._eos

    def _next_documents_first_token(self) -> int:
        """Return the target of an EOS at the chunk's end: MASKED, unless the lane's next token opens a document."""
        reader, _ = self._next_source()
        excerpt = reader.excerpt()
        if excerpt is None or reader.corpus.is_packed or excerpt.begin + reader.token > 0:
            return MASKED
        return self._token_at(reader, excerpt.document, 0)

    def _next_source(self) -> tuple[SourceReader, int | None]:
        """Return the source to read. In a mixture, also say how many tokens may be read before asking again."""
        if self._schedule is None:
            return self.readers[0], None
        counts = [reader.taken - reader.initial.before_schedule for reader in self.readers]
        for source, reader in enumerate(self.readers):
            is_inside_a_document = reader.token > 0 and not reader.waiting
            if is_inside_a_document:
                allowed = self._schedule.allowed(counts, source, reader.tokens_left_in_excerpt())
                if allowed:
                    return reader, allowed
                reader.waiting = True
        source = self._schedule.next_source(counts)
        reader = self.readers[source]
        return reader, self._schedule.allowed(counts, source, reader.tokens_left_in_excerpt())


def fresh_cursor(mixture: Mixture) -> Cursor:
    return (SourceCursor(),) * len(mixture.parts)
