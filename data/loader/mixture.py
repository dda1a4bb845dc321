"""Several corpora, each with its share of the tokens."""

from typing import NamedTuple

from longcarry.data.shards.corpus import Corpus
from longcarry.data.tokenizer import TokenizerRecord


class Part(NamedTuple):
    """One source of a mixture."""

    name: str
    corpus: Corpus
    share: float  # of the tokens; the shares add up to 1


class Mixture(NamedTuple):
    parts: tuple[Part, ...]  # sorted by name, so that their order in a config does not matter

    @classmethod
    def of(cls, corpus: Corpus) -> "Mixture":
        return cls((Part("", corpus, 1.0),))

    @property
    def tokenizer(self) -> TokenizerRecord:
        return self.parts[0].corpus.manifest.tokenizer
