"""Read other trainers' files of token ids as documents.

Megatron's .bin has an .idx that gives its documents. The others are one stream of ids, with an EOS between documents:
bare, as nanoGPT's .bin and OLMo's .npy are, or after a header of llm.c's or of NumPy's.
"""

import struct
from collections.abc import Iterator
from io import BufferedReader
from itertools import chain, islice, pairwise

import numpy as np

from longcarry.configs.errors import UserError
from longcarry.data.files.remote import Unavailable
from longcarry.data.files.storage import File, read_range
from longcarry.data.formats.records import MAX_BYTES, TOO_LONG, Record, npy_header
from longcarry.data.shards.manifest import TOKEN
from longcarry.data.tokenizer import Tokenizer

IDS = "ids"  # the kind of a record that holds one document's checked ids, as TOKEN
IDS_AT_ONCE = 2**18
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # signature, version, type of the ids, sequences, bounds of documents
MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LLMC_HEADER_BYTES = 1024  # of int32: a signature, a version and the count of ids, and then zeros
LLMC_TYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
# How much of a Megatron file is looked at to see which EOS it uses.
DOCUMENTS_TO_SAMPLE = 64
BYTES_TO_SAMPLE = 2**25
IF_MEANT = "Name the tokenizer that made them, or their separator with --eos; if both are right, pass --ids"


def token_records(stream: BufferedReader, file: File, tokenizer: Tokenizer, is_stated: bool) -> Iterator[Record]:
    """`is_stated` is the user's word that the ids are this tokenizer's, even though its EOS does not show it."""
    index = _index_beside(file)
    if index:
        return _megatron_records(stream, file.path, index, tokenizer, is_stated)
    return _stream_records(_blocks(stream, file, tokenizer), file.path, tokenizer, is_stated)


def _megatron_records(
    stream: BufferedReader, path: str, index: File, tokenizer: Tokenizer, is_stated: bool
) -> Iterator[Record]:
    documents = _megatron_documents(stream, path, index)
    first = _first_documents(documents)
    if not is_stated:
        _refuse_another_eos(first, path, tokenizer)
    for number, ids in enumerate(chain(first, documents), 1):
        where = f"{path}, document {number}"
        if ids is None:
            yield Record.fault(where, TOO_LONG)
            continue
        tokenizer.require_known_ids(ids, where)
        for piece in _split_at_eos(ids.astype(TOKEN), tokenizer.eos_id):
            if piece:
                yield Record(where, IDS, piece)


def _split_at_eos(ids: np.ndarray, eos: int) -> list[bytes]:
    """Return the ids before, between and after the EOS ids, as bytes."""
    bounds = [-1, *np.flatnonzero(ids == eos).tolist(), len(ids)]
    return [ids[before + 1 : end].tobytes() for before, end in pairwise(bounds)]


def _stream_records(blocks: Iterator[np.ndarray], path: str, tokenizer: Tokenizer, is_stated: bool) -> Iterator[Record]:
    """Split one stream of ids into documents at its EOS ids."""
    document = bytearray()
    number = 1

    def record() -> Record:
        where = f"{path}, document {number}"
        return Record(where, IDS, bytes(document)) if len(document) <= MAX_BYTES else Record.fault(where, TOO_LONG)

    eos_is_confirmed = is_stated
    for block in blocks:
        *closed, rest = _split_at_eos(block.astype(TOKEN), tokenizer.eos_id)
        for piece in closed:
            eos_is_confirmed = True
            document += piece
            if document:
                yield record()
                number += 1
                document.clear()
        if len(document) <= MAX_BYTES:
            document += rest
        elif not eos_is_confirmed:
            break
    if document and not eos_is_confirmed:
        raise UserError(
            f"{path} does not hold {tokenizer.eos_id}, the EOS of {tokenizer.name}, between its documents. {IF_MEANT}"
        )
    if document:
        yield record()


def _blocks(stream: BufferedReader, file: File, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Yield the checked ids of a file that has no index, a block at a time."""
    dtype, declared = _header(stream, file.path)
    advice = ""
    if dtype is None:
        dtype = _bare_type(stream.peek(), file, tokenizer)
        other = "uint32" if dtype.itemsize == 2 else "uint16"
        advice = f". The file was read as {dtype.name}; if it holds {other}, pass --format {other}"
    count = 0
    while data := stream.read(IDS_AT_ONCE * dtype.itemsize):
        if len(data) % dtype.itemsize:
            raise UserError(f"{file.path} is damaged, or holds no token ids: it ends inside an id{advice}")
        block = np.frombuffer(data, dtype)
        tokenizer.require_known_ids(block, file.path, advice)
        count += len(block)
        yield block
    if declared not in (None, count):
        raise UserError(f"{file.path} is damaged: it holds {count:,} ids, and its header says {declared:,}")


def _header(stream: BufferedReader, path: str) -> tuple[np.dtype | None, int | None]:
    """Read past the header, if there is one, and return the type and the count of the ids that it declares."""
    start = stream.peek()
    if start[:8] in LLMC_TYPES:
        count = int.from_bytes(stream.read(LLMC_HEADER_BYTES)[8:12], "little")
        return np.dtype(LLMC_TYPES[start[:8]]), count
    if not start.startswith(np.lib.format.MAGIC_PREFIX):
        return None, None
    try:
        header = npy_header(start)
    except ValueError as error:
        raise UserError(
            f"{path}: {error}; save the ids as one row of integers, with an EOS after each document"
        ) from None
    stream.read(header.size)
    return header.dtype, header.ids


def _bare_type(start: bytes, file: File, tokenizer: Tokenizer) -> np.dtype:
    """Without a header or a format, assume the narrower type that holds the vocabulary, as such files' writers do."""
    if file.format == "uint32" or (file.format != "uint16" and tokenizer.vocab_size > 2**16):
        return np.dtype("<u4")
    # uint32 ids that are read as uint16 would all be in range, so look for the zeros between them.
    words = np.frombuffer(start, "<u2", min(len(start) // 2, 4096))
    if len(words) >= 8 and not words[1::2].any():
        raise UserError(f"{file.path}: every second id is 0 when it is read as uint16; pass --format uint32")
    return np.dtype("<u2")


def index_path_of(file: File) -> str | None:
    """Return the path at which Megatron would keep a .bin file's index."""
    if file.kind != ".bin":
        return None
    stem_end = file.path.lower().rindex(".bin")
    return f"{file.path[:stem_end]}.idx"


def _index_beside(file: File) -> File | None:
    path = index_path_of(file)
    try:
        return File.at(path) if path else None
    except (FileNotFoundError, Unavailable):
        return None


def _megatron_documents(stream: BufferedReader, path: str, index: File) -> Iterator[np.ndarray | None]:
    """Yield each document, which Megatron stores as a run of sequences, or None for one that is too long."""
    header = read_range(index.path, 0, MEGATRON_HEADER.size)
    signature, version, code, sequences, bounds = MEGATRON_HEADER.unpack(header)
    lengths_at = MEGATRON_HEADER.size
    offsets_at = lengths_at + 4 * sequences
    bounds_at = offsets_at + 8 * sequences
    if (signature, version) != (b"MMIDIDX\0\0", 1) or code not in MEGATRON_TYPES:
        raise UserError(f"{index.path} is no Megatron index of token ids; move it away to split {path} at its EOS ids")
    damaged = f"{path} or {index.path} is damaged: they do not agree"
    if index.size < bounds_at + 8 * bounds:
        raise UserError(damaged)
    dtype = np.dtype(MEGATRON_TYPES[code])
    lengths = _numbers(index, lengths_at, sequences, "<i4")
    offsets = _numbers(index, offsets_at, sequences, "<i8")
    places = zip(offsets, lengths, strict=True)
    document_bounds = _complete_bounds(_numbers(index, bounds_at, bounds, "<i8"), sequences)
    position = 0
    for first, stop in pairwise(document_bounds):
        if not first <= stop <= sequences:
            raise UserError(damaged)
        begin = position
        for offset, length in islice(places, stop - first):
            if offset != position or length < 0:
                raise UserError(damaged)
            position += length * dtype.itemsize
        size = position - begin
        if size // dtype.itemsize * TOKEN.itemsize > MAX_BYTES:
            for left in range(size, 0, -IDS_AT_ONCE):
                stream.read(min(left, IDS_AT_ONCE))
            yield None
            continue
        data = stream.read(size)
        if len(data) < size:
            raise UserError(damaged)
        if data:
            yield np.frombuffer(data, dtype)
    if stream.read(1):
        raise UserError(damaged)


def _complete_bounds(bounds: Iterator[int], sequences: int) -> Iterator[int]:
    """Some writers record only sequences, and no documents. Each sequence after the last bound is then a document."""
    bound = 0
    yield bound
    for bound in bounds:
        yield bound
    yield from range(bound + 1, sequences + 1)


def _numbers(file: File, offset: int, count: int, dtype: str) -> Iterator[int]:
    """Yield an array of the index, which is read a block at a time."""
    width = np.dtype(dtype).itemsize
    for first in range(0, count, IDS_AT_ONCE):
        stop = min(count, first + IDS_AT_ONCE)
        yield from np.frombuffer(read_range(file.path, offset + first * width, offset + stop * width), dtype).tolist()


def _first_documents(documents: Iterator[np.ndarray | None]) -> list[np.ndarray | None]:
    """Take a sample from the beginning, with fewer documents if they are long."""
    first = []
    size = 0
    for ids in islice(documents, DOCUMENTS_TO_SAMPLE):
        first.append(ids)
        size += 0 if ids is None else ids.nbytes
        if size > BYTES_TO_SAMPLE:
            break
    return first


def _refuse_another_eos(documents: list[np.ndarray | None], path: str, tokenizer: Tokenizer) -> None:
    """Megatron may close each document with an EOS. If they all close with another id, the tokenizer is wrong."""
    last = {int(ids[-1]) for ids in documents if ids is not None}
    if len(documents) > 1 and len(last) == 1 and last != {tokenizer.eos_id}:
        raise UserError(
            f"{path}: its first documents all end with the id {min(last)}, "
            f"and the EOS of {tokenizer.name} is {tokenizer.eos_id}. {IF_MEANT}"
        )
