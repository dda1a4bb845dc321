"""The shard format, version 1. docs/data.md describes it."""

import hashlib
import json
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field

from longcarry.configs.errors import UserError

MANIFEST = "manifest.json"
VERSION = 1
TOKEN = np.dtype("<u4")

# The rows of a shard's index, which has a column for each document.
OFFSET = 0  # the byte of the tar at which its tokens begin
END = 1  # the shard's tokens up to its end, counting one EOS a document
CRC = 2  # CRC-32 of its tokens' bytes


class Shard(BaseModel):
    file: str
    index: str
    bytes: int
    documents: int
    tokens: int  # counting one EOS a document
    index_crc32: int


class TokenizerRecord(BaseModel):
    name: str
    fingerprint: str
    vocab_size: int
    eos_id: int

    def gives_the_ids_of(self, other: Self) -> bool:
        return (self.fingerprint, self.eos_id) == (other.fingerprint, other.eos_id)


class Manifest(BaseModel):
    format: Literal["longcarry-shards"] = "longcarry-shards"
    version: int = VERSION
    tokenizer: TokenizerRecord
    tokenizer_crc32: dict[Literal["tokenizer.json", "tokenizer_config.json"], int] = {}  # of the files beside it
    shards: list[Shard] = Field(min_length=1)

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self.shards)

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)

    @property
    def fingerprint(self) -> str:
        """Changes with any token, since an index holds every document's checksum; not with a folder's place."""
        shards = [[shard.documents, shard.tokens, shard.index_crc32] for shard in self.shards]
        identity = json.dumps([self.tokenizer.fingerprint, self.tokenizer.eos_id, shards])
        return hashlib.sha256(identity.encode()).hexdigest()

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        if not path.is_file():
            raise UserError(
                f"{folder} is not a folder of shards: there is no {path}. "
                "Make one with `longcarry shard INPUT --out DIR --tokenizer NAME`"
            )
        try:
            record = json.loads(path.read_bytes())
            if record["version"] > VERSION:
                raise UserError(f"{path} has format version {record['version']}; upgrade longcarry to read it")
            return cls.model_validate(record)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged, or is not longcarry's: {error}") from None
