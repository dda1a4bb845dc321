"""Replay any range of a lane's tokens as text, for `longcarry inspect --step`."""

import re
from collections.abc import Callable
from itertools import pairwise
from typing import override

import numpy as np

from longcarry.data.loader.batches import pack
from longcarry.data.loader.lanes import MASKED, Cursor, Lane, fresh_cursor
from longcarry.data.loader.mixture import Mixture
from longcarry.data.loader.source_reader import SourceReader
from longcarry.data.shards.corpus import Corpus, Span
from longcarry.data.shards.long_documents import Document
from longcarry.data.shards.manifest import Shard
from longcarry.data.tokenizer import Tokenizer

type LaneOf = Callable[..., Lane]  # makes one particular lane, from a mixture and a `cursor`

NOT_PRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f⟦⟧]")


class IndexOnlyCorpus(Corpus):
    """A copy of a corpus whose documents have the right lengths and no content, so that no shard is read."""

    def __init__(self, corpus: Corpus) -> None:
        vars(self).update(vars(corpus))
        self.is_packed = corpus.is_packed
        self.lengths = corpus.lengths
        self.is_remote = False
        self.holds_text = False
        self._original = corpus

    @override
    def index(self, shard: Shard) -> np.ndarray:
        return self._original.index(shard)

    @override
    def index_path_of(self, shard: Shard) -> str:
        return self._original.index_path_of(shard)

    @override
    def documents(self, span: int | Span) -> list:
        added_eos = 0 if self.is_packed else 1
        return [range(tokens - added_eos) for tokens in self.locate(span).tokens.tolist()]

    @override
    def shared_document(self, span: Span) -> Document:
        return self.documents(span)[0]


class FirstVersionLane(Lane):
    """A lane as version 1 read it, to replay the steps that were trained then."""

    def __init__(self, mixture: Mixture, lane: int, lanes: int, seed: int, cursor: Cursor | None = None) -> None:
        round_robin = tuple(source._replace(round_robin=1) for source in cursor or fresh_cursor(mixture))
        super().__init__(mixture, lane, lanes, seed, round_robin)
        self._shares = [part.share for part in mixture.parts]

    @override
    def _next_source(self) -> tuple[SourceReader, None]:
        """Stay with an open document. Between documents, take the source that is furthest below its share."""
        total = sum(reader.taken for reader in self.readers)
        keys = []
        for reader, share in zip(self.readers, self._shares, strict=True):
            is_between_documents = reader.token == 0
            surplus = reader.taken - share * total
            keys.append((is_between_documents, surplus))
        return self.readers[keys.index(min(keys))], None


def cursor_after(mixture: Mixture, lane_of: LaneOf, cursor: Cursor | None, tokens: int) -> Cursor:
    """Move a cursor on by so many tokens. The indexes are enough for that, except in text, which must be tokenised."""
    parts = []
    for part in mixture.parts:
        corpus = part.corpus if part.corpus.holds_text else IndexOnlyCorpus(part.corpus)
        parts.append(part._replace(corpus=corpus))
    lane = lane_of(Mixture(tuple(parts)), cursor=cursor)
    for _ in lane.advance(tokens):
        pass
    return lane.cursor


def transcript(mixture: Mixture, lane_of: LaneOf, cursor: Cursor, tokens: int, tokenizer: Tokenizer) -> str:
    """Decode the tokens from the cursor on, with notes in ⟦brackets⟧. Such brackets in the text itself are escaped."""
    batch = pack([lane_of(mixture, cursor=cursor)], rows=1, chunk=tokens)
    ids = batch.tokens[0]
    starts = batch.starts[0]
    origins = _origins(mixture, lane_of(mixture, cursor=cursor), tokens)
    begins = sorted({0, *np.flatnonzero(starts).tolist()})
    lines = []
    for begin, end in pairwise([*begins, tokens]):
        opening = "start" if starts[begin] else "continued"
        line = f"⟦{opening}: {origins[begin]}⟧" if begin in origins else f"⟦{opening}⟧"
        if ids[end - 1] == tokenizer.eos_id:
            line += _printable(tokenizer, ids[begin : end - 1]) + "⟦EOS⟧"
        else:
            line += _printable(tokenizer, ids[begin:end])
        if batch.targets[0, end - 1] == MASKED:
            line += "⟦masked⟧"
        lines.append(line + "\n")
    return "".join(lines)


def _printable(tokenizer: Tokenizer, ids: np.ndarray) -> str:
    text = tokenizer.decode(ids.tolist())
    return NOT_PRINTABLE.sub(lambda found: ascii(found[0]).strip("'"), text)


def _origins(mixture: Mixture, lane: Lane, tokens: int) -> dict[int, str]:
    """Say where each piece came from, by the position at which it begins."""
    origins = {}
    position = 0
    for reader, excerpt, first, size, _ in lane.advance(tokens):
        assert excerpt.span is not None  # the lane is not held out
        source = mixture.parts[lane.readers.index(reader)].name
        unit = "window" if reader.corpus.is_packed else "document"
        origin = f"{source}, {reader.corpus.name_of(excerpt.span.shard)}, {unit} {excerpt.number}"
        if first > 0:
            origin += f", token {first}"
        origins[position] = origin
        position += size
    return origins
