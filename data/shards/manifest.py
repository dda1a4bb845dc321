"""The shard format, version 2. docs/data.md describes it."""

import hashlib
import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Final, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveInt

from longcarry.configs.errors import UserError
from longcarry.configs.output import UNFINISHED as UNFINISHED
from longcarry.data.files.remote import Unavailable
from longcarry.data.files.storage import read_whole
from longcarry.data.tokenizer import TokenizerRecord

MANIFEST = "manifest.json"
HOW_TO_SHARD = "Make one with `longcarry shard INPUT --out DIR --tokenizer NAME`"
FORMAT: Final = "longcarry-shards"
VERSION = 2
TOKEN = np.dtype("<u4")

# The rows of a shard's index, which has a column for each document.
OFFSET = 0  # the byte of the tar at which its tokens begin
END = 1  # the shard's tokens up to its end, counting one EOS a document
CRC = 2  # CRC-32 of its tokens' bytes
SIZE = 3  # in the index of another tool's shard only: the bytes of its member


class Shard(BaseModel):
    file: str
    index: str
    bytes: int
    documents: PositiveInt
    tokens: PositiveInt  # counting one EOS a document
    index_crc32: int


TokenizerFile = Literal["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"]


class Manifest(BaseModel):
    format: Literal["longcarry-shards"] = FORMAT
    version: int = VERSION
    tokenizer: TokenizerRecord
    tokenizer_crc32: dict[TokenizerFile, int] = {}  # of the files beside it
    recipe: str | None = None  # a digest of the inputs and options of `longcarry shard`
    reading: int | None = Field(None, exclude=True)  # of another tool's shards: a checksum of how they are read
    skipped: int = 0  # bad records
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
        identity = json.dumps(
            [self.tokenizer.fingerprint, self.tokenizer.eos_id, shards, *filter(None, [self.reading])]
        )
        return hashlib.sha256(identity.encode()).hexdigest()

    def tokenizer_files(self, folder: Path | str) -> dict[str, bytes]:
        """`bytes` has none."""
        files: dict[str, bytes] = {}
        for file, checksum in self.tokenizer_crc32.items():
            files[file] = read_whole(f"{folder}/{file}")
            if zlib.crc32(files[file]) != checksum:
                raise UserError(f"{folder}/{file} is damaged: it is not the file that the shards were made with")
        return files

    def _identified(self, folder: Path | str) -> Self:
        """Version 1 did not record the tokenizer's identity, but has its files."""
        if self.tokenizer.identity is None:
            with suppress(UserError, FileNotFoundError):  # whatever needs those files reports their damage
                self.tokenizer = self.tokenizer.with_identity(self.tokenizer_files(folder))
        return self

    @classmethod
    def read(cls, folder: Path | str) -> Self:
        if (manifest := cls.find(folder)) is None:
            raise UserError(f"{folder} is not a folder of shards: there is no {folder}/{MANIFEST}. {HOW_TO_SHARD}")
        return manifest

    @classmethod
    def find(cls, folder: Path | str) -> Self | None:
        """None if the folder has no manifest, or another tool's."""
        path = f"{folder}/{MANIFEST}"
        try:
            content = read_whole(path)
            if FORMAT.encode() not in content:
                json.JSONDecoder().raw_decode(content.decode("utf-8-sig").lstrip())  # or else it may be ours, ruined
                return None
            record = json.loads(content)
            if record["version"] > VERSION:
                raise UserError(f"{path} has format version {record['version']}; upgrade longcarry to read it")
            return cls.model_validate(record)._identified(folder)
        except (FileNotFoundError, NotADirectoryError, Unavailable):
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged, or is not longcarry's: {error}") from None
