"""One lane's progress through one source: its cursor, and the documents that it reads next."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from longcarry.data.files.remote import CONNECTIONS
from longcarry.data.loader.samplers import Sampler
from longcarry.data.shards.corpus import Corpus, Span
from longcarry.data.shards.long_documents import Document

_prefetchers = ThreadPoolExecutor(CONNECTIONS, "span")


class SourceCursor(NamedTuple):
    """Locates a lane's next token in one source. Checkpoints store the values in this order; version 1 had four."""

    span: int = 0  # the sampler's turn
    document: int = 0  # in that turn's shuffled order
    token: int = 0  # in the document, or in the lane's part of it
    taken: int = 0  # the tokens that the lane has had from this source
    before_schedule: int = 0  # those of them that it had in version 1, when mixtures had no schedule
    waiting: int = 0  # 1 if the lane left the document for another source, and will resume it as if it were new
    round_robin: int = 0  # 1 if the source stays round-robin whatever its documents, because version 1 began it so
    earlier: int = 0  # the tokens that the average lane had from this source in earlier mixtures


@dataclass(slots=True)  # quicker to make than a named tuple, and there is one for each document
class Excerpt:
    """The tokens of one document that a lane is assigned, which is usually all of them."""

    document: Document
    begin: int
    end: int  # the document's EOS counts as the token at len(document)
    span: Span | None  # None for the lone EOS with which a held-out lane opens
    number: int  # of the document in its shard


class SourceReader:
    """Holds one turn's excerpts at a time. `Lane.advance` moves its position."""

    def __init__(self, sampler: Sampler, lane: int, cursor: SourceCursor) -> None:
        self.sampler = sampler
        self.corpus = sampler.corpus
        self.lane = lane
        self.initial = cursor  # also holds the fields that never change
        self.span = cursor.span
        self.document = cursor.document
        self.token = cursor.token
        self.taken = cursor.taken
        self.waiting = bool(cursor.waiting)
        self._excerpts: list[Excerpt] | None = None  # those of the current turn, once they are read
        self._prefetched = self._prefetch(cursor.span)

    @property
    def cursor(self) -> SourceCursor:
        return self.initial._replace(
            span=self.span, document=self.document, token=self.token, taken=self.taken, waiting=int(self.waiting)
        )

    def excerpt(self) -> Excerpt | None:
        """Return the current excerpt, after moving past finished and empty turns. None is the end of a held-out set."""
        while True:
            if self._excerpts is None:
                self._excerpts = self._load_turn()
                if self._excerpts is None:
                    return None
            if self.document < len(self._excerpts):
                return self._excerpts[self.document]
            self.span += 1
            self.document = 0
            self._excerpts = None

    def tokens_left_in_excerpt(self) -> int:
        excerpt = self.excerpt()
        assert excerpt is not None  # only a mixture asks, and a held-out lane has one source
        return excerpt.end - excerpt.begin - self.token

    def _load_turn(self) -> list[Excerpt] | None:
        prefetched = self._prefetched
        self._prefetched = self._prefetch(self.span + 1)
        if prefetched is None:
            return self._read(self.span)
        if prefetched.done() and prefetched.exception():  # the outage that made it fail may have passed since
            return self._read(self.span)
        return prefetched.result()

    def _prefetch(self, turn: int) -> Future[list[Excerpt] | None] | None:
        """Begin to read a turn in the background, if that is slow enough to be worth a thread."""
        if self.corpus.is_remote or self.corpus.holds_text:
            return _prefetchers.submit(self._read, turn)
        return None

    def _read(self, turn: int) -> list[Excerpt] | None:
        assignment = self.sampler.assignment(self.lane, turn)
        if assignment is None:
            return None
        stored = []
        for span in assignment.spans:
            stored += _excerpts_of(self.corpus, span)
        excerpts = [stored[number] for number in assignment.order(len(stored))]
        if turn == 0 and self._opens_with_eos():
            excerpts.insert(0, Excerpt(np.empty(0, np.uint32), begin=0, end=1, span=None, number=0))
        return excerpts

    def _opens_with_eos(self) -> bool:
        """A held-out lane does, so that the first token of its first document is a target too."""
        if not self.sampler.held_out or self.corpus.is_packed:
            return False
        return not self.sampler.begins_inside_a_document(self.lane)


def _excerpts_of(corpus: Corpus, span: Span) -> list[Excerpt]:
    added_eos = 0 if corpus.is_packed else 1
    if span.part is None:
        numbered = enumerate(corpus.documents(span), span.first)
        return [Excerpt(document, 0, len(document) + added_eos, span, number) for number, document in numbered]
    document = corpus.shared_document(span)
    # The index only estimates the tokens of a text. Neighbouring parts are scaled alike, so they still meet.
    true_length = len(document) + added_eos
    indexed_length = int(span.tokens[0])
    begin = span.part.start * true_length // indexed_length
    end = span.part.stop * true_length // indexed_length
    return [Excerpt(document, begin, end, span, span.first)] if begin < end else []
