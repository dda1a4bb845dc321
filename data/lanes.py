"""A lane: documents laid end to end, each closed by one EOS."""

from typing import NamedTuple

import numpy as np

from longcarry.data.corpus import Corpus
from longcarry.data.mixture import Mixture
from longcarry.data.shuffle import shuffled

MASKED = -100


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
        self._span: list[np.ndarray] | None = None  # the documents of the place's span, once read

    def document(self) -> np.ndarray | None:
        """The document at the place, which first moves past used and empty spans. None at a held-out end."""
        while True:
            if self._span is None:
                epoch, entry = divmod(self.lane + self.place.span * self.lanes, self.corpus.spans)
                if self.held_out and epoch:
                    return None
                self._span = self._read_span(epoch, entry)
            if self.place.document < len(self._span):
                return self._span[self.place.document]
            self.place, self._span = Place(self.place.span + 1, taken=self.place.taken), None

    def _read_span(self, epoch: int, entry: int) -> list[np.ndarray]:
        stored = self.corpus.read(shuffled(entry, self.corpus.spans, f"{self.seed}/{epoch}"))
        documents = [stored[shuffled(i, len(stored), f"{self.seed}/{epoch}/{entry}")] for i in range(len(stored))]
        return [np.empty(0, np.uint32), *documents] if self.held_out and self.place.span == 0 else documents


class Lane:
    def __init__(
        self, mixture: Mixture, lane: int, lanes: int, seed: int, cursor: Cursor | None = None, held_out: bool = False
    ) -> None:
        """A `held_out` lane ends after one epoch, and opens with a lone EOS so that every token is a target once."""
        self.lane, self._eos = lane, mixture.tokenizer.eos_id
        places = zip(mixture.parts, cursor or [Place()] * len(mixture.parts), strict=True)
        self._shares = {Walk(part.corpus, lane, lanes, seed, place, held_out): part.share for part, place in places}

    @property
    def cursor(self) -> Cursor:
        return tuple(walk.place for walk in self._shares)

    def read(self, tokens: np.ndarray, starts: np.ndarray, targets: np.ndarray) -> None:
        """Fill three rows with the next chunk. Whatever lies past a held-out lane's end is left as it is."""
        done = 0
        while done < len(tokens) and (document := (walk := self._walk()).document()) is not None:
            span, number, token, taken = walk.place
            count = min(len(tokens) - done, len(document) + 1 - token)
            body = document[token : token + count]
            tokens[done : done + len(body)] = body
            tokens[done + len(body) : done + count] = self._eos
            starts[done : done + count] = False
            starts[done] = token == 0
            done += count
            number, token = (number + 1, 0) if token + count > len(document) else (number, token + count)
            walk.place = Place(span, number, token, taken + count)
        if done:
            targets[: done - 1] = tokens[1:done]
            targets[done - 1] = self._peek()

    def _peek(self) -> int:
        walk = self._walk()
        if (document := walk.document()) is None:
            return MASKED
        return int(document[walk.place.token]) if walk.place.token < len(document) else self._eos

    def _walk(self) -> Walk:
        """The source of the open document; between documents, the one furthest below its share of the tokens."""
        total = sum(walk.place.taken for walk in self._shares)
        return min(self._shares, key=lambda walk: (not walk.place.token, walk.place.taken - self._shares[walk] * total))
