"""Turn records into token ids. This is the work that `longcarry shard` gives to its worker processes."""

import numpy as np

from longcarry.data.formats.records import BadRecord, Record, decode_ids, decode_text, without_outer_eos
from longcarry.data.prepare.settings import Settings
from longcarry.data.prepare.token_files import IDS
from longcarry.data.shards.manifest import TOKEN
from longcarry.data.tokenizer import Tokenizer, Unencodable

# A record's ids, its fault, or None if it is blank. Bytes pass between processes several times as fast as arrays.
type Encoded = bytes | BadRecord | None


def encoded_dtype(tokenizer: Tokenizer) -> np.dtype:
    """The type of the ids in the bytes that `encode_records` returns, which is the tokenizer's own."""
    (ids,) = tokenizer.encode([""])
    return ids.dtype


def encode_records(tokenizer: Tokenizer, settings: Settings, records: list[Record]) -> list[Encoded]:
    """Tokenise the records of text in one batch, and check those that hold ids already."""

    def holds_ids(record: Record) -> bool:
        return bool(settings.ids) or record.kind == IDS

    tokenised = iter(_tokenise(tokenizer, settings.field, [record for record in records if not holds_ids(record)]))
    dtype = encoded_dtype(tokenizer)
    results = []
    for record in records:
        if holds_ids(record):
            results.append(_given_ids(record, settings.field, tokenizer, dtype))
        else:
            results.append(next(tokenised))
    return results


def _given_ids(record: Record, field: str, tokenizer: Tokenizer, dtype: np.dtype) -> Encoded:
    if record.kind == IDS:  # the reader of its token file has checked it
        ids = np.frombuffer(record.data, TOKEN)
        return tokenizer.with_bos(ids).astype(dtype).tobytes()
    try:
        ids = without_outer_eos(decode_ids(record, field), tokenizer.eos_id)
    except BadRecord as error:
        return error
    if len(ids) == 0:
        return None
    tokenizer.require_known_ids(ids, record.where)
    if tokenizer.eos_id in ids:
        return BadRecord(
            f"{record.where}: has an EOS inside, so it is no one document. "
            "If the records are packed windows, shard the documents that they were cut from"
        )
    return tokenizer.with_bos(ids).astype(dtype).tobytes()


def _tokenise(tokenizer: Tokenizer, field: str, records: list[Record]) -> list[Encoded]:
    results: list[Encoded] = [None] * len(records)
    texts = {}  # by the number of the record
    for number, record in enumerate(records):
        try:
            text = decode_text(record, field)
        except BadRecord as error:
            results[number] = error
            continue
        if text and not text.isspace():
            texts[number] = text
    for number, ids in zip(texts, tokenizer.try_encode(list(texts.values())), strict=True):
        if isinstance(ids, Unencodable):
            results[number] = BadRecord(f"{records[number].where}: {ids}")
        else:
            results[number] = ids.tobytes()
    return results
