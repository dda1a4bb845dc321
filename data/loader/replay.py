"""Any stretch of a lane, as text."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from longcarry.data.loader.batches import pack
from longcarry.data.loader.lanes import MASKED, Cursor, Lane, SourceCursor, SourceReader
from longcarry.data.loader.mixture import Mixture
from longcarry.data.shards.corpus import Corpus, Span
from longcarry.data.shards.long_documents import Document
from longcarry.data.tokenizer import Tokenizer

LaneOf = Callable[..., Lane]  # from a mixture, and a `cursor`
NOT_PRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f⟦⟧]")


class IndexOnlyCorpus(Corpus):
    """Documents of the right lengths and no content, from the index alone."""

    def __init__(self, corpus: Corpus) -> None:
        self.__dict__ = corpus.__dict__ | {"is_remote": False, "holds_text": False, "lengths": corpus.lengths}
        self.__dict__ |= {"is_packed": corpus.is_packed, "index": corpus.index, "index_path_of": corpus.index_path_of}

    def documents(self, span: int | Span) -> list:
        return [range(tokens - (not self.is_packed)) for tokens in self.locate(span).tokens.tolist()]

    def shared_document(self, span: Span) -> Document:
        return self.documents(span)[0]


class FirstVersionLane(Lane):
    """A lane as version 1 read it, for the steps that were trained then."""

    def __init__(self, mixture: Mixture, lane: int, lanes: int, seed: int, cursor: Cursor | None = None) -> None:
        places = cursor or [SourceCursor()] * len(mixture.parts)
        super().__init__(mixture, lane, lanes, seed, tuple(place._replace(round_robin=1) for place in places))
        self._shares = [part.share for part in mixture.parts]

    def _next(self) -> tuple[SourceReader, None]:
        """The source of the open document; between documents, the one furthest below its share of the tokens."""
        total = sum(reader.taken for reader in self.readers)
        sources = zip(self.readers, self._shares, strict=True)
        ranks = [(not reader.token, reader.taken - share * total) for reader, share in sources]
        return self.readers[ranks.index(min(ranks))], None


def cursor_after(mixture: Mixture, lane_of: LaneOf, cursor: Cursor | None, tokens: int) -> Cursor:
    """Only text has to be read for that."""
    parts = (
        part if part.corpus.holds_text else part._replace(corpus=IndexOnlyCorpus(part.corpus)) for part in mixture.parts
    )
    lane = lane_of(Mixture(tuple(parts)), cursor=cursor)
    for _ in lane.advance(tokens):
        pass
    return lane.cursor


def transcript(mixture: Mixture, lane_of: LaneOf, cursor: Cursor, tokens: int, tokenizer: Tokenizer) -> str:
    """What the packer gives from the cursor on. Marks are in ⟦brackets⟧, which the text never holds unescaped."""
    (ids,), (starts,), (targets,) = pack([lane_of(mixture, cursor=cursor)], 1, tokens)
    origins, shown = dict(_origins(mixture, lane_of(mixture, cursor=cursor), tokens)), []
    for begin, end in pairwise([*sorted({0, *np.flatnonzero(starts).tolist()}), tokens]):
        opening = "start" if starts[begin] else "continued"
        shown.append(f"⟦{opening}: {origins[begin]}⟧" if begin in origins else f"⟦{opening}⟧")
        closed = int(ids[end - 1] == tokenizer.eos_id)
        text = tokenizer.decode(ids[begin : end - closed].tolist())
        shown.append(NOT_PRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text))
        shown.append("⟦EOS⟧" * closed + "⟦masked⟧" * int(targets[end - 1] == MASKED) + "\n")
    return "".join(shown)


def _origins(mixture: Mixture, lane: Lane, tokens: int) -> Iterator[tuple[int, str]]:
    """Where each piece lies in the stretch, and where it came from."""
    position = 0
    for reader, (*_, span, number), first, size, _ in lane.advance(tokens):
        assert span is not None
        source = mixture.parts[lane.readers.index(reader)].name
        unit = "window" if reader.corpus.is_packed else "document"
        origin = f"{source}, {reader.corpus.name_of(span.shard)}, {unit} {number}"
        yield position, origin + f", token {first}" * (first > 0)
        position += size
