"""Read the members of another tool's WebDataset tar, with their offsets.

`webdataset` defines which sample a member belongs to. The bytes are read here with `tarfile`, because webdataset's
reader gives no offsets for later ranged reads, and takes a truncated file for a complete one.
"""

import re
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from longcarry.configs.errors import UserError
from longcarry.data.files.storage import BLOCK, File, OnRead, ignore_progress, open_stream
from longcarry.data.formats.records import MAX_BYTES, TOO_LONG, Record
from longcarry.data.formats.webdataset_library import load_webdataset

HIDDEN_OR_METADATA = re.compile(r"(^|/)\.[^/]*$|^__[^/]*__(/|$)")
MANY_DOCUMENTS = re.compile(
    r"\.(jsonl|ndjson|jsonlines|parquet|arrow|csv|tsv|warc|wet)(\.(gz|zstd?|bz2|xz))?$", re.IGNORECASE
)
READABLE_EXTENSION = re.compile(r"(?:^|[.*])((?:txt|text|npy|json)(?:\.gz)?)$")
OTHER = "other"  # the kind of a member that is not read
CHOOSE = "choose with --member, or a source's `member`"


class Member(NamedTuple):
    name: str
    sample: str  # the key that it shares with the other members of its sample
    extension: str
    offset: int  # of its contents in the tar
    record: Record


def sample_and_extension(name: str) -> tuple[str, str]:
    """Split a member's name by WebDataset's rule. A name without an extension is a sample of its own."""
    sample, extension = load_webdataset().tariterators.base_plus_ext(name)
    if sample is None:
        return name, ""
    return sample, extension.lower()


def kind_of(extension: str) -> str | None:
    """Return the kind of record that an extension or a pattern stands for, or None if it is not a known one."""
    found = READABLE_EXTENSION.search(extension)
    return found[1].replace("text", "txt") if found else None


def may_have_fields(pattern: str | None) -> bool:
    """Whether the members that a pattern chooses can be JSON."""
    kind = kind_of(pattern.lower()) if pattern else None
    return kind is None or kind.startswith("json")


def require_one_document(file: File, name: str) -> None:
    if MANY_DOCUMENTS.search(name):
        raise UserError(f"{file.path}: the member {name} holds many documents; unpack it, for `longcarry shard`")


def read_members(file: File, pattern: str | None, on_read: OnRead = ignore_progress) -> Iterator[Member]:
    """Yield the members whose extension or name fits the pattern.

    Without a pattern, every member is yielded, but one of an unknown kind has an empty record of the kind OTHER.
    """
    if pattern:
        pattern = pattern.lower().lstrip(".")
    skipped = ""  # an example for the message, and one that holds many documents if there is any
    has_read_any = False
    with _open_tar(file, on_read) as tar:
        for entry in _entries(tar):
            sample, extension = sample_and_extension(entry.name)
            where = f"{file.path}, member {entry.name}"
            kind = _chosen_kind(file, entry.name, extension, pattern) if pattern else kind_of(extension)
            if kind:
                has_read_any = True
                yield Member(entry.name, sample, extension, entry.offset_data, _read_record(tar, entry, kind, where))
                continue
            if not MANY_DOCUMENTS.search(skipped):
                skipped = entry.name
            if not pattern:
                yield Member(entry.name, sample, extension, entry.offset_data, Record(where, OTHER, b""))
    if skipped and not has_read_any:
        require_one_document(file, skipped)
        wanted = f".{pattern}" if pattern else ".txt, .json, .json.gz or .npy"
        raise UserError(f"{file.path} has no {wanted} member, only such as {skipped}; {CHOOSE}")


def check_headers(file: File) -> None:
    """Raise if any header of the tar is damaged."""
    with _open_tar(file, ignore_progress) as tar:
        for _ in _entries(tar):
            pass


def _chosen_kind(file: File, name: str, extension: str, pattern: str) -> str | None:
    """Return the kind as which a member is read, or None if the pattern does not choose it."""
    if not (fnmatchcase(extension, pattern) or fnmatchcase(name.lower(), pattern)):
        return None
    require_one_document(file, name)
    return kind_of(extension) or kind_of(pattern) or "txt"


def _read_record(tar: Any, entry: tarfile.TarInfo, kind: str, where: str) -> Record:
    if not entry.isreg() or entry.issparse():
        raise UserError(f"{where}: is a link or a sparse file; make the tar of plain files")
    if entry.size > MAX_BYTES:
        return Record.fault(where, TOO_LONG)
    return Record(where, kind, tar.extractfile(entry).read())


class _StrictHeader(tarfile.TarInfo):
    """Raises at a missing or garbled header, which `tarfile` would take for the end of the archive."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"{error} at byte {tar.offset}") from None


@contextmanager
def _open_tar(file: File, on_read: OnRead) -> Iterator[tarfile.TarFile]:
    mode: Any = "r|" if file.compression else "r:"  # a decompressed stream cannot seek
    try:
        with (
            open_stream(file, on_read) as stream,
            tarfile.open(fileobj=stream, mode=mode, tarinfo=_StrictHeader) as tar,
        ):
            yield tar
    except tarfile.TarError as error:
        raise UserError(f"{file.path} is damaged: {error}") from None


def _entries(tar: Any) -> Iterator[tarfile.TarInfo]:
    """Yield the header of each member that is neither a folder nor hidden, and then check the end of the file."""
    while entry := tar.next():
        tar.members.clear()  # `tarfile` would keep every header in memory
        if not entry.isdir() and not HIDDEN_OR_METADATA.search(entry.name):
            yield entry
    # Reading to the end also makes the decompressor verify its checksum.
    while rest := tar.fileobj.read(BLOCK):
        if rest.strip(b"\0"):
            raise tarfile.ReadError(f"there is more after the end mark at byte {tar.offset}")
