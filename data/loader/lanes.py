"""A lane: documents laid end to end, each closed by one EOS."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import NamedTuple

import numpy as np

from longcarry.data.files.remote import CONNECTIONS
from longcarry.data.loader.mixture import Mixture
from longcarry.data.loader.mixture_schedule import MixtureSchedule
from longcarry.data.loader.samplers import RoundRobinSampler, Sampler, for_evaluation, for_training
from longcarry.data.shards.corpus import Corpus, Span
from longcarry.data.shards.long_documents import Document

MASKED = -100

_readers = ThreadPoolExecutor(CONNECTIONS, "span")


class SourceCursor(NamedTuple):
    """A lane's next token in one source. Version 1 had the first four fields."""

    span: int = 0  # among the spans dealt to the lane
    document: int = 0  # in the span's shuffled order
    token: int = 0  # in the document, or in the lane's part of it
    taken: int = 0  # the tokens that the lane has had from this source
    before_schedule: int = 0  # those of them that it had in version 1
    waiting: int = 0  # 1 if the document was left for another source, and will go on as from a start
    round_robin: int = 0  # 1 if the source is dealt in turn whatever its documents, as version 1 began it
    earlier: int = 0  # the tokens that the mean lane had from this source in earlier mixtures


Cursor = tuple[SourceCursor, ...]  # by part of the mixture

# A document, where the lane's part of it begins and ends, counting the EOS, and its span and its number in the shard.
Excerpt = tuple[Document, int, int, Span | None, int]


class SourceReader:
    """A lane's way through one source."""

    def __init__(self, sampler: Sampler, lane: int, place: SourceCursor) -> None:
        self.sampler = sampler
        self.corpus = sampler.corpus
        self.lane = lane
        self.span = place.span
        self.document = place.document
        self.token = place.token
        self.taken = place.taken
        self.waiting = place.waiting
        self.origin = place  # where the reader began; the other fields never change
        self._excerpts: list[Excerpt] | None = None  # those of the place's span, once read
        self._ahead = self._prefetch(place.span)

    @property
    def place(self) -> SourceCursor:
        return self.origin._replace(
            span=self.span, document=self.document, token=self.token, taken=self.taken, waiting=self.waiting
        )

    def excerpt(self) -> Excerpt | None:
        """The one at the place, which first moves past used and empty spans. None at a held-out end."""
        while True:
            if self._excerpts is None:
                ahead = self._ahead
                self._ahead = self._prefetch(self.span + 1)
                usable = ahead and not (ahead.done() and ahead.exception())  # an outage may have passed since
                self._excerpts = ahead.result() if ahead and usable else self._read(self.span)
                if self._excerpts is None:
                    return None
            if self.document < len(self._excerpts):
                return self._excerpts[self.document]
            self.span += 1
            self.document = 0
            self._excerpts = None

    def _prefetch(self, turn: int) -> Future[list[Excerpt] | None] | None:
        return _readers.submit(self._read, turn) if self.corpus.is_remote or self.corpus.holds_text else None

    def _read(self, turn: int) -> list[Excerpt] | None:
        if (dealt := self.sampler.dealt(self.lane, turn)) is None:
            return None
        excerpts = [excerpt for span in dealt.spans for excerpt in _excerpts(self.corpus, span)]
        excerpts = [excerpts[number] for number in dealt.order(len(excerpts))]
        opens = self.sampler.held_out and turn == 0 and not self.corpus.is_packed
        if opens and not self.sampler.opens_with_a_part(self.lane):
            excerpts.insert(0, (np.empty(0, np.uint32), 0, 1, None, 0))  # a lone EOS
        return excerpts


def _excerpts(corpus: Corpus, span: Span) -> list[Excerpt]:
    eos = not corpus.is_packed
    if span.part is None:
        numbered = zip(corpus.documents(span), count(span.first))
        return [(document, 0, len(document) + eos, span, number) for document, number in numbered]
    document = corpus.shared_document(span)
    # The index only estimates the tokens of a text. Neighbouring parts are scaled alike, so they still meet.
    begin, end = (at * (len(document) + eos) // int(span.tokens[0]) for at in (span.part.start, span.part.stop))
    return [(document, begin, end, span, span.first)] if begin < end else []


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
        for part, place in zip(mixture.parts, cursor or [SourceCursor()] * len(mixture.parts), strict=True):
            if held_out:
                sampler = for_evaluation(part.corpus, lanes, limit)
            elif place.round_robin:
                sampler = RoundRobinSampler(part.corpus, lanes, seed)
            else:
                sampler = for_training(part.corpus, lanes, seed)
            self.readers.append(SourceReader(sampler, lane, place))
        self._eos = mixture.tokenizer.eos_id
        earlier = [reader.origin.earlier for reader in self.readers]
        self._rota = MixtureSchedule(mixture, lane, lanes, earlier) if len(self.readers) > 1 else None

    @property
    def cursor(self) -> Cursor:
        return tuple(reader.place for reader in self.readers)

    def advance(self, tokens: int) -> Iterator[tuple[SourceReader, Excerpt, int, int, bool]]:
        """Move on by so many tokens, a piece of a document at a time.

        Yields each piece's source, its excerpt, its first token in the document, its size, and whether it is a start.
        """
        while tokens:
            reader, allowed = self._next()
            if (excerpt := reader.excerpt()) is None:
                return
            first = excerpt[1] + reader.token
            rest = excerpt[2] - first
            size = allowed or rest
            if size > tokens:  # quicker than `min`, and this loop sets the loader's pace
                size = tokens
            is_start = not reader.token or reader.waiting == 1
            reader.waiting = 0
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

        A target is the document's next token, wherever that is read. After an EOS, it is the next document's first.
        """
        done = 0
        begins = []
        other_targets: dict[int, int] = {}  # by position, where the target is not the lane's next token
        for reader, excerpt, first, size, is_start in self.advance(len(tokens)):
            document = excerpt[0]
            is_closed = first + size > len(document)
            tokens[done : done + size - is_closed] = document[first : first + size]
            windows = reader.corpus.is_packed
            if is_start:
                begins.append(done)
                if done and (first or windows):
                    other_targets.setdefault(done - 1, MASKED)
            if windows:  # its own EOS ids split it
                before = max(0, first - 1)
                closed = np.flatnonzero(document[before : first + size - 1] == self._eos)
                begins += (closed + done + before + 1 - first).tolist()
            done += size
            if is_closed:
                tokens[done - 1] = self._eos
            else:
                other_targets[done - 1] = self._token_at(reader, document, first + size)
        if done:
            starts[:done] = False
            starts[begins] = True
            targets[: done - 1] = tokens[1:done]
            targets[done - 1] = self._peek()
            for position, target in other_targets.items():
                targets[position] = target

    def _token_at(self, reader: SourceReader, document: Document, position: int) -> int:
        if position < len(document):
            return int(document[position : position + 1][0])
        return MASKED if reader.corpus.is_packed else self._eos

    def _peek(self) -> int:
        """The lane's next token if that opens a document, which an EOS may be asked to predict."""
        reader, _ = self._next()
        excerpt = reader.excerpt()
        if excerpt is None or excerpt[1] or reader.token or reader.corpus.is_packed:
            return MASKED
        return self._token_at(reader, excerpt[0], 0)

    def _next(self) -> tuple[SourceReader, int | None]:
        """The source to read, and in a mixture how many tokens of its document before asking again."""
        if self._rota is None:
            return self.readers[0], None
        counts = [reader.taken - reader.origin.before_schedule for reader in self.readers]
        for source, reader in enumerate(self.readers):
            if reader.token and not reader.waiting:
                if allowed := self._rota.allowed(counts, source, _rest(reader)):
                    return reader, allowed
                reader.waiting = 1
        source = self._rota.source(counts)
        return self.readers[source], self._rota.allowed(counts, source, _rest(self.readers[source]))


def _rest(reader: SourceReader) -> int:
    excerpt = reader.excerpt()
    assert excerpt is not None  # a held-out lane has one source
    return excerpt[2] - excerpt[1] - reader.token
