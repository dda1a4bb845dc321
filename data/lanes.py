"""A lane: documents laid end to end, each closed by one EOS."""

from typing import NamedTuple

import numpy as np

from longcarry.data.corpus import Corpus
from longcarry.data.shuffle import shuffled

MASKED = -100


class Cursor(NamedTuple):
    """A lane's next token."""

    span: int = 0  # among the spans dealt to the lane
    document: int = 0  # in the span's shuffled order
    token: int = 0


class Lane:
    """With the epochs' permutations of the spans laid end to end, lane l takes entries l, l + lanes, and so on."""

    def __init__(
        self, corpus: Corpus, lane: int, lanes: int, seed: int, cursor: Cursor | None = None, held_out: bool = False
    ) -> None:
        """A `held_out` lane ends after one epoch, and opens with a lone EOS so that every token is a target once."""
        self.corpus, self.lane, self.lanes, self.seed, self.held_out = corpus, lane, lanes, seed, held_out
        self.cursor = cursor or Cursor()
        self._eos = corpus.manifest.tokenizer.eos_id
        self._span: list[np.ndarray] | None = None  # the documents of the cursor's span, once read

    def read(self, tokens: np.ndarray, starts: np.ndarray, targets: np.ndarray) -> None:
        """Fill three rows with the next chunk. Whatever lies past a held-out lane's end is left as it is."""
        done = 0
        while done < len(tokens) and (document := self._document()) is not None:
            span, number, token = self.cursor
            count = min(len(tokens) - done, len(document) + 1 - token)
            body = document[token : token + count]
            tokens[done : done + len(body)] = body
            tokens[done + len(body) : done + count] = self._eos
            starts[done : done + count] = False
            starts[done] = token == 0
            done += count
            ended = token + count > len(document)
            self.cursor = Cursor(span, number + 1, 0) if ended else Cursor(span, number, token + count)
        if done:
            targets[: done - 1] = tokens[1:done]
            targets[done - 1] = self._peek()

    def _peek(self) -> int:
        if (document := self._document()) is None:
            return MASKED
        return int(document[self.cursor.token]) if self.cursor.token < len(document) else self._eos

    def _document(self) -> np.ndarray | None:
        """The document under the cursor, which first moves past used and empty spans. None at a held-out end."""
        while True:
            if self._span is None:
                epoch, entry = divmod(self.lane + self.cursor.span * self.lanes, self.corpus.spans)
                if self.held_out and epoch:
                    return None
                self._span = self._read_span(epoch, entry)
            if self.cursor.document < len(self._span):
                return self._span[self.cursor.document]
            self.cursor, self._span = Cursor(self.cursor.span + 1), None

    def _read_span(self, epoch: int, entry: int) -> list[np.ndarray]:
        stored = self.corpus.read(shuffled(entry, self.corpus.spans, f"{self.seed}/{epoch}"))
        documents = [stored[shuffled(i, len(stored), f"{self.seed}/{epoch}/{entry}")] for i in range(len(stored))]
        return [np.empty(0, np.uint32), *documents] if self.held_out and self.cursor.span == 0 else documents
