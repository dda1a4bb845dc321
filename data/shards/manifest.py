"""The shard format, version 2. docs/data.md describes it."""

import hashlib
import json
import zlib
from array import array
from contextlib import suppress
from pathlib import Path
from typing import Final, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveInt

from longcarry.configs.errors import UserError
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
SIZE = 3  # the bytes of its member; only the index of another tool's shard has this row
INDEX_ROWS = 3
EXTERNAL_INDEX_ROWS = 4


def index_of(columns: array, rows: int) -> np.ndarray:
    """Turn the documents' entries, listed one document after another, into a [rows, documents] index."""
    return np.array(columns, "<i8").reshape(-1, rows).T.copy()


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
    tokenizer_crc32: dict[TokenizerFile, int] = {}  # of the tokenizer's files, which lie beside the manifest
    recipe: str | None = None  # a digest of the inputs and options of `longcarry shard`
    reading: int | None = Field(default=None, exclude=True)  # a checksum of how another tool's shards are decoded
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
        """A digest that changes with any token, since an index holds every document's CRC, but not with the path."""
        shards = [[shard.documents, shard.tokens, shard.index_crc32] for shard in self.shards]
        identity = [self.tokenizer.fingerprint, self.tokenizer.eos_id, shards]
        if self.reading:
            identity.append(self.reading)
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()

    def tokenizer_files(self, folder: Path | str) -> dict[str, bytes]:
        """Read and check the tokenizer's files. The built-in `bytes` tokenizer has none."""
        files: dict[str, bytes] = {}
        for file, checksum in self.tokenizer_crc32.items():
            files[file] = read_whole(f"{folder}/{file}")
            if zlib.crc32(files[file]) != checksum:
                raise UserError(f"{folder}/{file} is damaged: it is not the file that the shards were made with")
        return files

    def _with_tokenizer_identity(self, folder: Path | str) -> Self:
        """Version 1 did not record the tokenizer's identity, so compute it from the tokenizer's files."""
        if self.tokenizer.identity is None:
            with suppress(UserError, FileNotFoundError):  # whatever needs those files reports their damage
                self.tokenizer = self.tokenizer.with_identity(self.tokenizer_files(folder))
        return self

    @classmethod
    def read(cls, folder: Path | str) -> Self:
        manifest = cls.find(folder)
        if manifest is None:
            raise UserError(f"{folder} is not a folder of shards: there is no {folder}/{MANIFEST}. {HOW_TO_SHARD}")
        return manifest

    @classmethod
    def find(cls, folder: Path | str) -> Self | None:
        """Return None if the folder has no manifest, or has another tool's."""
        path = f"{folder}/{MANIFEST}"
        try:
            content = read_whole(path)
            if FORMAT.encode() not in content:
                # This raises unless the file begins with JSON, because anything else may be our own, truncated.
                json.JSONDecoder().raw_decode(content.decode("utf-8-sig").lstrip())
                return None
            record = json.loads(content)
            if record["version"] > VERSION:
                raise UserError(f"{path} has format version {record['version']}; upgrade longcarry to read it")
            return cls.model_validate(record)._with_tokenizer_identity(folder)
        except (FileNotFoundError, NotADirectoryError, Unavailable):
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged, or is not longcarry's: {error}") from None
