"""The options of `longcarry shard` that decide what the shards hold."""

from typing import NamedTuple

from longcarry.data.formats.fields import DEFAULT_FIELD
from longcarry.data.shards.writer import SHARD_TOKENS


class Settings(NamedTuple):
    """With the input and the tokenizer, these decide every byte. Manifests hold a digest of them in this order."""

    field: str = DEFAULT_FIELD
    member: str | None = None
    shard_tokens: int = SHARD_TOKENS
    shuffle: bool = False
    held_out: float = 0.0
    seed: int = 0
    ids: bool | None = None  # whether the records hold token ids; None if the user has not said

    @property
    def identity(self) -> tuple:
        """The settings as they are recorded. Text gives the same shards with `--no-ids` as without it."""
        return self._replace(ids=bool(self.ids))
