"""A lane: documents laid end to end, each closed by one EOS."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from longcarry.data.corpus import Corpus, Document
from longcarry.data.mixture import Mixture
from longcarry.data.remote import CONNECTIONS
from longcarry.data.shuffle import permutation, shuffled

MASKED = -100

_readers = ThreadPoolExecutor(CONNECTIONS, "span")


class Place(NamedTuple):
    """A lane's next token in one source."""

    span: int = 0  # among the spans dealt to the lane
    document: int = 0  # in the span's shuffled order
    token: int = 0
    taken: int = 0  # the tokens that the lane has had from this source


Cursor = tuple[Place, ...]  # by part of the mixture


class Walk:
    """With the epochs' permutations of the spans laid end to end, lane l takes entries l, l + lanes, and so on."""

    def __init__(self, corpus: Corpus, lane: int, lanes: int, seed: int, place: Place, held_out: bool) -> None:
        self.corpus, self.lane, self.lanes, self.seed, self.held_out = corpus, lane, lanes, seed, held_out
        self.place = place
        self._span: list[Document] | None = None  # the documents of the place's span, once read
        self._ahead = self._prefetch(place.span)

    def document(self) -> Document | None:
        """The document at the place, which first moves past used and empty spans. None at a held-out end."""
        while True:
            if self._span is None:
                ahead, self._ahead = self._ahead, self._prefetch(self.place.span + 1)
                usable = ahead and not (ahead.done() and ahead.exception())  # an outage may have passed since
                self._span = ahead.result() if ahead and usable else self._read(self.place.span)
                if self._span is None:
                    return None
            if self.place.document < len(self._span):
                return self._span[self.place.document]
            self.place, self._span = Place(self.place.span + 1, taken=self.place.taken), None

    def dealt(self, turn: int) -> tuple[int, str] | None:
        """The corpus's span that the lane gets in that turn, and the key that shuffles its documents."""
        epoch, entry = divmod(self.lane + turn * self.lanes, self.corpus.spans)
        if self.held_out and epoch:
            return None
        return shuffled(entry, self.corpus.spans, f"{self.seed}/{epoch}"), f"{self.seed}/{epoch}/{entry}"

    def _prefetch(self, turn: int) -> Future[list[Document] | None] | None:
        return _readers.submit(self._read, turn) if self.corpus.is_remote or self.corpus.tokenises else None

    def _read(self, turn: int) -> list[Document] | None:
        if (dealt := self.dealt(turn)) is None:
            return None
        stored = self.corpus.documents(dealt[0])
        documents = [stored[number] for number in permutation(len(stored), dealt[1])]
        opens = self.held_out and turn == 0 and not self.corpus.windows
        return [np.empty(0, np.uint32), *documents] if opens else documents


class Lane:
    def __init__(
        self, mixture: Mixture, lane: int, lanes: int, seed: int, cursor: Cursor | None = None, held_out: bool = False
    ) -> None:
        """A `held_out` lane ends after one epoch, and opens with a lone EOS so that every token is a target once."""
        self.lane, self._eos = lane, mixture.tokenizer.eos_id
        places = zip(mixture.parts, cursor or [Place()] * len(mixture.parts), strict=True)
        self.walks = [Walk(part.corpus, lane, lanes, seed, place, held_out) for part, place in places]
        self._shares = [part.share for part in mixture.parts]

    @property
    def cursor(self) -> Cursor:
        return tuple(walk.place for walk in self.walks)

    def advance(self, tokens: int) -> Iterator[tuple[Walk, Document, int, int]]:
        """Move on by so many tokens. Yields the source, document, first token and count of each piece passed."""
        while tokens and (document := (walk := self._walk()).document()) is not None:
            span, number, token, taken = walk.place
            left = len(document) + (not walk.corpus.windows) - token
            if left <= tokens:
                count, walk.place = left, Place(span, number + 1, 0, taken + left)
            else:
                count, walk.place = tokens, Place(span, number, token + tokens, taken + tokens)
            tokens -= count
            yield walk, document, token, count

    def read(self, tokens: np.ndarray, starts: np.ndarray, targets: np.ndarray) -> None:
        """Fill three rows with the next chunk. Whatever lies past a held-out lane's end is left as it is."""
        done, begins, edges = 0, [], []
        for walk, document, token, count in self.advance(len(tokens)):
            body = document[token : token + count]
            tokens[done : done + len(body)] = body
            if len(body) < count:
                tokens[done + count - 1] = self._eos
            if not token:
                begins.append(done)
            if walk.corpus.windows:  # its own EOS ids split it, and no target crosses either of its ends
                before = max(0, token - 1)
                closed = np.flatnonzero(document[before : token + count - 1] == self._eos)
                begins += (closed + done + before + 1 - token).tolist()
                edges += [done - 1] * (done > 0) + [done + count - 1] * (token + count == len(document))
            done += count
        if done:
            starts[:done] = False
            starts[begins] = True
            targets[: done - 1] = tokens[1:done]
            targets[done - 1] = self._peek()
            targets[edges] = MASKED

    def _peek(self) -> int:
        walk = self._walk()
        if (document := walk.document()) is None or (walk.corpus.windows and not walk.place.token):
            return MASKED
        token = walk.place.token
        return int(document[token : token + 1][0]) if token < len(document) else self._eos

    def _walk(self) -> Walk:
        """The source of the open document; between documents, the one furthest below its share of the tokens."""
        if len(self.walks) == 1:
            return self.walks[0]
        places = self.cursor
        total = sum(place.taken for place in places)
        ranks = [(not p.token, p.taken - share * total) for p, share in zip(places, self._shares, strict=True)]
        return self.walks[ranks.index(min(ranks))]
