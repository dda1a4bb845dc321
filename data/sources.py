"""From a source in a config to a corpus."""

from pathlib import Path

from longcarry.configs.data import Source
from longcarry.data.corpus import Corpus


def open_source(source: Source, lanes: int, tokenizer: str | None) -> Corpus:
    """`tokenizer` is for shards that do not record one. The caller checks that the corpus's own suits the model."""
    corpus = Corpus(Path(source.path).expanduser().absolute(), lanes)
    corpus.check_sizes()
    return corpus
