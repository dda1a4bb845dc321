"""What a checkpoint records of the data, so that its cursors can be read."""

from pydantic import BaseModel

from longcarry.configs.schema import Config
from longcarry.data.lanes import Cursor, Place
from longcarry.data.mixture import Mixture


class SourceRecord(BaseModel):
    fingerprint: str
    share: float


class Stream(BaseModel):
    """What gives the cursors their meaning."""

    sources: dict[str, SourceRecord]  # in the order of a cursor's rows
    lanes: int
    seed: int

    def deals_as(self, other: "Stream") -> bool:
        """Whether a place in a source means the same in both."""
        return (self.lanes, self.seed) == (other.lanes, other.seed)

    def carry_over(self, rows: list[list[int]], now: "Stream") -> Cursor:
        """A lane's saved cursor. In another mixture each source keeps its place, and the shares count from here."""
        places = [Place(*row) for row in rows]
        if self == now:
            return tuple(places)
        known = {source.fingerprint: place for source, place in zip(self.sources.values(), places, strict=True)}
        return tuple(known.pop(source.fingerprint, Place())._replace(taken=0) for source in now.sources.values())


def stream_of(config: Config, mixture: Mixture) -> Stream:
    sources = {
        name: SourceRecord(fingerprint=corpus.manifest.fingerprint, share=share)
        for name, corpus, share in mixture.parts
    }
    return Stream(sources=sources, lanes=config.data.lanes, seed=config.seed)
