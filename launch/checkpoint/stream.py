"""What a checkpoint records of the data, so that its cursors can be read."""

from pydantic import BaseModel

from longcarry.configs.schema import Config
from longcarry.data.loader import samplers
from longcarry.data.loader.lanes import Cursor
from longcarry.data.loader.mixture import Mixture
from longcarry.data.loader.source_reader import SourceCursor


class SourceRecord(BaseModel):
    fingerprint: str
    share: float
    crowded: bool = False  # whether a run that version 1 began must begin a new epoch of it; see `samplers.is_crowded`


class Stream(BaseModel):
    """All that decides the order of the data. A saved cursor is a place in the stream that it was saved with."""

    sources: dict[str, SourceRecord]  # in the order of a cursor's rows
    lanes: int
    seed: int
    dealing: int = 1  # the version of the rules by which the data is divided among the lanes

    def has_same_lanes_and_seed(self, other: "Stream") -> bool:
        """If so, a lane's place in a source means the same in both streams."""
        return self.lanes == other.lanes and self.seed == other.seed

    def is_same_data(self, other: "Stream") -> bool:
        """Whether both have the same lanes, seed and mixture, by whichever version's rules."""
        return self.has_same_lanes_and_seed(other) and self._mixture() == other._mixture()

    def _mixture(self) -> list[tuple[str, str, float]]:
        return [(name, source.fingerprint, source.share) for name, source in self.sources.items()]

    def convert_cursor(self, rows: list[list[int]], now: "Stream") -> Cursor:
        """Turn a lane's cursor that was saved in this stream into its cursor in the stream `now`.

        In another mixture, each source keeps its place, and the shares are counted from here on.
        """
        places = [SourceCursor(*row) for row in rows]
        if self.dealing < now.dealing:
            anew = self._dealt_anew(now)
            places = [_migrated(place, name in anew) for name, place in zip(self.sources, places, strict=True)]
        if self.is_same_data(now):
            return tuple(places)
        tokens = sum(place.taken - place.before_schedule for place in places)
        known = {}
        for source, place in zip(self.sources.values(), places, strict=True):
            earlier = place.earlier + round(source.share * tokens)
            known[source.fingerprint] = place._replace(taken=0, before_schedule=0, earlier=earlier)
        return tuple(known.pop(source.fingerprint, SourceCursor()) for source in now.sources.values())

    def migration(self, now: "Stream") -> str | None:
        """Tell the user how the data will differ from what the saved version would have read. None if it will not."""
        if self.dealing == now.dealing:
            return None
        changes = []
        if anew := self._dealt_anew(now):
            changes.append(
                f"lanes repeated each other in {', '.join(anew)}, so a new epoch splits it into equal partitions"
            )
        if len(now.sources) > 1:
            changes.append("the lanes now read the sources in time slots, so that every step holds the shares")
        return f"migrating the data's order from version {self.dealing}: {'; '.join(changes)}" if changes else None

    def _dealt_anew(self, now: "Stream") -> list[str]:
        crowded = {source.fingerprint for source in now.sources.values() if source.crowded}
        return [name for name, source in self.sources.items() if source.fingerprint in crowded]


def _migrated(place: SourceCursor, anew: bool) -> SourceCursor:
    """Convert a cursor of version 1. The count of tokens goes on, and the mixture's schedule begins here."""
    moved = SourceCursor(taken=place.taken) if anew else place._replace(round_robin=1)
    return moved._replace(before_schedule=place.taken)


def stream_of(config: Config, mixture: Mixture) -> Stream:
    lanes = config.data.lanes
    sources = {}
    for name, corpus, share in mixture.parts:
        crowded = samplers.is_crowded(corpus, lanes)
        sources[name] = SourceRecord(fingerprint=corpus.manifest.fingerprint, share=share, crowded=crowded)
    return Stream(sources=sources, lanes=lanes, seed=config.seed, dealing=samplers.VERSION)
