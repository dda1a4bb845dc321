"""Several corpora, each with its share of the tokens."""

from typing import NamedTuple

from longcarry.data.shards.corpus import Corpus
from longcarry.data.tokenizer import TokenizerRecord


class Part(NamedTuple):
    name: str
    corpus: Corpus
    share: float


class Mixture(NamedTuple):
    parts: tuple[Part, ...]  # by name, so that their order in a config means nothing

    @classmethod
    def of(cls, corpus: Corpus) -> "Mixture":
        return cls((Part("", corpus, 1.0),))

    @property
    def tokenizer(self) -> TokenizerRecord:
        return self.parts[0].corpus.manifest.tokenizer
