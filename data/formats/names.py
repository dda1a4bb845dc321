"""The formats that `longcarry shard` reads, and the suffixes and first bytes by which each is known."""

import re

SUFFIXES = {
    "text": (".txt", ".text", ".md", ".markdown", ".rst", ".tex"),
    "lines": (),
    "jsonl": (".jsonl", ".ndjson", ".jsonlines", ".json"),
    "json": (),  # another name for jsonl: one reader takes lines and arrays
    "csv": (".csv",),
    "tsv": (".tsv",),
    "plain-tsv": (),
    "parquet": (".parquet",),
    "arrow": (".arrow", ".feather"),
    "warc": (".wet", ".warc"),
    "tar": (".tar",),
    "tokens": (".bin", ".npy"),
    "uint16": (),
    "uint32": (),
}
BY_SUFFIX = {suffix: name for name, suffixes in SUFFIXES.items() for suffix in suffixes}
FORMATS_WITH_FIELDS = {"jsonl", "csv", "tsv", "plain-tsv", "parquet", "arrow"}
TOKEN_FORMATS = {"tokens", "uint16", "uint32"}
BEGINNINGS = {
    "jsonl": re.compile(rb'(\xef\xbb\xbf)?\s*+(\{"[^\r\n]*+(?<=\})\s++\{"|\[\s*+\{\s*+"[^"\n]*+"\s*+:)'),
    "warc": re.compile(rb"WARC/\d\.\d+\r?\n"),
}


def many_documents_in(start: bytes) -> str | None:
    """Name the multi-document format that these first bytes look like, if any.

    The guess is only used to refuse a file, never to choose how to read it.
    """
    return next((name for name, beginning in BEGINNINGS.items() if beginning.match(start)), None)
