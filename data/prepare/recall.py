"""The recall task, a form of passkey retrieval: a key is stated, filler text follows, and the key is asked for."""

from collections.abc import Iterator

import numpy as np

from longcarry.data.tokenizer import Tokenizer

KEYS = "ABCDEFGHIJKLMNOP"
STATEMENT = "The key is {0} {0} {0} {0}"
FILLER = ". Rain fell on the hills all day"
QUESTION = ". The key is {}"


class Recall:
    def __init__(self, tokenizer: Tokenizer) -> None:
        what = "the recall task"
        self._statements = tokenizer.encode([STATEMENT.format(key) for key in KEYS], what)
        self._questions = tokenizer.without_bos().encode([QUESTION.format(key) for key in KEYS], what)
        (self._filler,) = tokenizer.without_bos().encode([FILLER], what)

    def document(self, key: int, distance: int) -> np.ndarray:
        """The last token is the answer. It is `distance` tokens after the key, or later if the question is longer."""
        question = self._questions[key]
        filler = np.resize(self._filler, max(0, distance - len(question)))
        return np.concatenate([self._statements[key], filler, question])

    def documents(self, count: int, nearest: int, furthest: int, seed: int) -> Iterator[np.ndarray]:
        random = np.random.default_rng(seed)
        for _ in range(count):
            key = int(random.integers(len(KEYS)))
            distance = int(random.integers(nearest, furthest + 1))
            yield self.document(key, distance)
