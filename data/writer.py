"""Write documents as WebDataset shards, with their indexes and manifest."""

import tarfile
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from longcarry.configs.errors import UserError
from longcarry.data.manifest import MANIFEST, TOKEN, Manifest, Shard
from longcarry.data.tokenizer import Tokenizer

SHARD_TOKENS = 100_000_000
BATCH_CHARACTERS = 4_000_000  # enough to keep the tokenizer's threads busy


def tokenise(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Leaves out texts that are empty or blank."""
    batch, size = [], 0
    for text in texts:
        if text.strip():
            batch.append(text)
            size += len(text)
        if size >= BATCH_CHARACTERS:
            yield from tokenizer.encode(batch)
            batch, size = [], 0
    yield from tokenizer.encode(batch)


def write_shards(
    documents: Iterable[np.ndarray], out: Path, tokenizer: Tokenizer, shard_tokens: int = SHARD_TOKENS
) -> Manifest:
    """`documents` are token ids without an EOS. A failure leaves `out` empty."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder; choose another, or remove it")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as scratch:
        shards: list[Shard] = []
        remaining = iter(documents)
        for first in remaining:
            path = Path(scratch, f"shard-{len(shards):06d}.tar")
            shards.append(_write_shard(path, chain([first], remaining), shard_tokens))
        if not shards:
            raise UserError("the input holds no document with any text")
        for path in list(Path(scratch).iterdir()):
            path.rename(out / path.name)
    for file, content in tokenizer.files.items():
        (out / file).write_bytes(content)
    checksums = {file: zlib.crc32(content) for file, content in tokenizer.files.items()}
    manifest = Manifest.model_validate(
        {"tokenizer": tokenizer._asdict(), "tokenizer_crc32": checksums, "shards": shards}
    )
    (out / MANIFEST).write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
    return manifest


def _write_shard(path: Path, documents: Iterator[np.ndarray], shard_tokens: int) -> Shard:
    """Takes documents until the shard is full."""
    from webdataset import TarWriter  # it imports torch, which takes seconds

    columns: list[tuple[int, int, int]] = []
    tokens = 0
    with path.open("wb") as file, TarWriter(file, mtime=0, user="", group="") as tar:
        for document in documents:
            ids = np.ascontiguousarray(document, TOKEN)
            size = tar.write({"__key__": f"{path.stem}/{len(columns):09d}", "npy": ids})
            member_end = tar.tarstream.offset - -size % tarfile.BLOCKSIZE
            tokens += len(ids) + 1
            columns.append((member_end - ids.nbytes, tokens, zlib.crc32(ids.data)))
            if tokens >= shard_tokens:
                break
    index, index_path = np.array(columns, "<i8").T.copy(), path.with_suffix(".index.npy")
    np.save(index_path, index)
    return Shard(
        file=path.name,
        index=index_path.name,
        bytes=path.stat().st_size,
        documents=len(columns),
        tokens=tokens,
        index_crc32=zlib.crc32(index.data),
    )
