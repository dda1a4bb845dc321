"""The records in other tools' WebDataset tars.

The stock reader imports torch, gives no offsets, and takes a cut file for a whole one, so this reads with `tarfile`.
"""

import re
import tarfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from longcarry.configs.errors import UserError
from longcarry.data.files.storage import BLOCK, File, open_stream
from longcarry.data.formats.fields import DEFAULT_FIELD
from longcarry.data.formats.names import many_documents_in
from longcarry.data.formats.records import MAX_BYTES, TOO_LONG, BadRecord, Record, decode

HIDDEN_OR_METADATA = re.compile(r"(^|/)\.[^/]*$|^__[^/]*__(/|$)")
ABOUT_THE_TAR = re.compile(
    r"(^|/)((readme|licen[cs]e|copying|notice|citation|changelog|checksums|(md5|sha\d+)sums?)([-_.][^/]*)?"
    r"|([^/.]*[-_])?(meta|metadata|manifest|index|info|dataset|stats|config|success)(\.(json|ya?ml|toml))?"
    r"|metadata\.jsonl)$",
    re.IGNORECASE,
)
MANY_DOCUMENTS = re.compile(
    r"\.(jsonl|ndjson|jsonlines|parquet|arrow|csv|tsv|warc|wet)(\.(gz|zstd?|bz2|xz))?$", re.IGNORECASE
)
OTHER = "other"  # the kind of a member that is not read
FIRST_MEMBERS = 256  # in which a document must be found
FIRST_BYTES = 2**25
CHOOSE = "choose with --member, or a source's `member`"


class Member(NamedTuple):
    name: str
    sample: str
    extension: str
    offset: int
    record: Record


class Choice(NamedTuple):
    """Which members hold the documents."""

    pattern: str | None  # the user's
    kind: str
    extension: str  # of the first document
    unrelated: tuple[str, ...] = ()  # of the members beside it that hold none, as meta.json


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a missing or garbled header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(f"{error} at byte {tar.offset}") from None


def _split(name: str) -> tuple[str, str]:
    """The sample's key and the member's extension, at the first dot of the base name, as WebDataset has it."""
    folder, slash, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    return folder + slash + stem, extension.lower()


def _kind(extension: str) -> str | None:
    found = re.search(r"(?:^|[.*])((?:txt|text|npy|json)(?:\.gz)?)$", extension)
    return found[1].replace("text", "txt") if found else None


def may_have_fields(pattern: str | None) -> bool:
    """Whether the members that a pattern chooses can be JSON."""
    return (_kind((pattern or "").lower()) or "json").startswith("json")


@contextmanager
def _entries(file: File, on_read: Callable[[int], object] = int) -> Iterator[Iterator[tuple[Any, tarfile.TarInfo]]]:
    def walk(tar: Any) -> Iterator[tuple[Any, tarfile.TarInfo]]:
        while entry := tar.next():
            tar.members.clear()
            if not entry.isdir() and not HIDDEN_OR_METADATA.search(entry.name):
                yield tar, entry
        while rest := tar.fileobj.read(BLOCK):  # which also brings a compressed file to its checksum
            if rest.strip(b"\0"):
                raise tarfile.ReadError(f"there is more after the end mark at byte {tar.offset}")

    mode: Any = "r|" if file.compression else "r:"
    try:
        with (
            open_stream(file, on_read) as stream,
            tarfile.open(fileobj=stream, mode=mode, tarinfo=_StrictHeader) as tar,
        ):
            yield walk(tar)
    except tarfile.TarError as error:
        raise UserError(f"{file.path} is damaged: {error}") from None


def _require_one_document(file: File, name: str) -> None:
    if MANY_DOCUMENTS.search(name):
        raise UserError(f"{file.path}: the member {name} holds many documents; unpack it, for `longcarry shard`")


def _members(file: File, pattern: str | None, on_read: Callable[[int], object] = int) -> Iterator[Member]:
    """Those whose extension or name fits the pattern; without one, all, of which only known kinds are read."""
    pattern, passed_over, found = pattern and pattern.lower().lstrip("."), "", False
    with _entries(file, on_read) as entries:
        for tar, entry in entries:
            (sample, extension), where = _split(entry.name), f"{file.path}, member {entry.name}"
            if not pattern:
                kind = _kind(extension)
            elif fnmatchcase(extension, pattern) or fnmatchcase(entry.name.lower(), pattern):
                _require_one_document(file, entry.name)
                kind = _kind(extension) or _kind(pattern) or "txt"
            else:
                kind = None
            if not kind:
                passed_over = passed_over if MANY_DOCUMENTS.search(passed_over) else entry.name
                if not pattern:
                    yield Member(entry.name, sample, extension, entry.offset_data, Record(where, OTHER, b""))
                continue
            if not entry.isreg() or entry.issparse():
                raise UserError(f"{where}: is a link or a sparse file; make the tar of plain files")
            fits, found = entry.size <= MAX_BYTES, True
            record = Record(where, kind, tar.extractfile(entry).read()) if fits else Record.fault(where, TOO_LONG)
            yield Member(entry.name, sample, extension, entry.offset_data, record)
    if passed_over and not found:
        _require_one_document(file, passed_over)
        wanted = f".{pattern}" if pattern else ".txt, .json, .json.gz or .npy"
        raise UserError(f"{file.path} has no {wanted} member, only such as {passed_over}; {CHOOSE}")


def _first_members(files: list[File], pattern: str | None) -> Iterator[Member]:
    members = (member for file in files for member in _members(file, pattern) if member.record.kind != OTHER)
    size = 0
    for member in islice(members, FIRST_MEMBERS):
        yield member
        size += len(member.record.data)
        if size > FIRST_BYTES:
            return


def choose_members(files: list[File], pattern: str | None, field: str) -> tuple[Choice, Record | None]:
    """The first sample that has a document decides, and `documents_in` holds the others to it. Also that document."""
    found: list[tuple[Member, str | np.ndarray]] = []
    blank = None
    faults: list[tuple[Member, BadRecord]] = []
    extensions: Counter[str] = Counter()
    for member in _first_members(files, pattern):
        extensions[member.extension] += 1
        if found and member.sample != found[0][0].sample:
            continue
        try:
            document = decode(member.record, field)
        except BadRecord as error:
            faults.append((member, error))
            continue
        if len(document.strip() if isinstance(document, str) else document):
            found.append((member, document))
        else:
            blank = blank or member
    if not found and not blank:
        if faults:
            raise UserError(f"{faults[0][1]}. If the documents are in other members, {CHOOSE}")
        return Choice(pattern, "txt", "txt"), None
    # A sample may hold one document in two forms. The form that more samples have is taken.
    found.sort(key=lambda one: (-extensions[one[0].extension], one[0].record.kind))
    first = found[0][0] if found else blank
    assert first is not None
    kind = first.record.kind
    for other, document in found:
        if other.record.kind != kind and not _same(document, found[0][1]):
            raise UserError(
                f"{files[0].path}: the documents could be its .{kind} or its .{other.record.kind} members; {CHOOSE}"
            )
    if not _kind(first.extension) and kind == "txt" and (format := many_documents_in(first.record.data)):
        raise UserError(
            f"{first.record.where}: holds many documents; unpack it, for `longcarry shard --format {format}`"
        )
    if field != DEFAULT_FIELD and not pattern and not kind.startswith("json"):
        raise UserError(
            f"{files[0].path}: its documents are .{kind} members, which have no field {field!r}; "
            f"leave out the field, or {CHOOSE}"
        )
    unrelated = sorted(member.extension for member, _ in faults if member.sample == first.sample)
    return Choice(pattern, kind, first.extension, tuple(unrelated)), first.record


def first_records(files: list[File], choice: Choice) -> Iterator[Record]:
    """Those among the first members that are of the chosen kind."""
    return (member.record for member in _first_members(files, choice.pattern) if member.record.kind == choice.kind)


def _same(one: str | np.ndarray, other: str | np.ndarray) -> bool:
    return type(one) is type(other) and bool(np.array_equal(one, other))


def documents_in(file: File, choice: Choice, field: str, on_read: Callable[[int], object] = int) -> Iterator[Member]:
    """Members need not be grouped by sample. Unless a pattern chooses them, each sample must have just one."""
    members = _members(file, choice.pattern, on_read)
    return _of_one_kind(file, members, choice.kind) if choice.pattern else _one_a_sample(file, members, choice, field)


def _of_one_kind(file: File, members: Iterator[Member], kind: str) -> Iterator[Member]:
    """An unknown extension is read as text, unless it stands beside a known one, as a label beside a caption."""
    is_known: dict[str, bool] = {}
    for member in members:
        known = _kind(member.extension) is not None
        if member.record.kind not in (kind, "fault") or is_known.setdefault(member.sample, known) != known:
            raise UserError(
                f"{file.path}: the chosen members are of mixed kinds, such as {member.name} beside .{kind} documents; "
                f"{CHOOSE}, and end it with one extension"
            )
        yield member


def _one_a_sample(file: File, members: Iterator[Member], choice: Choice, field: str) -> Iterator[Member]:
    kind = choice.kind
    taken: dict[str, str] = {}
    strays: dict[str, str] = {}
    unread: dict[str, Member] = {}  # by sample: a member that is a bad record, unless a document stands beside it
    for member in members:
        is_of_kind = member.record.kind in (kind, "fault") and member.extension not in choice.unrelated
        if is_of_kind and member.extension != choice.extension and (fault := _fault(member, field)):
            if member.sample not in taken and not ABOUT_THE_TAR.search(member.name):
                unread[member.sample] = member._replace(record=Record.fault(member.record.where, fault))
        elif is_of_kind:
            if other := taken.get(member.sample):
                raise UserError(
                    f"{file.path}: the members {other} and {member.name} belong to one sample; "
                    f"{CHOOSE}: `{_split(other)[1]}` takes one of them, and `*{kind}` takes both"
                )
            taken[member.sample] = member.name
            strays.pop(member.sample, None)
            unread.pop(member.sample, None)
            yield member
        elif member.sample not in taken and (not ABOUT_THE_TAR.search(member.name) or not _fault(member, field)):
            strays[member.sample] = member.name
    for sample, member in unread.items():
        strays.pop(sample, None)
        yield member
    for name in strays.values():
        _require_one_document(file, name)
    if strays:
        raise UserError(
            f"{file.path}: the member {min(strays.values())} would be left out, as {len(strays):,} of "
            f"{len(strays) + len(taken):,} samples have no document in .{kind}; {CHOOSE}"
        )


def _fault(member: Member, field: str) -> str | None:
    """Why it is no document, if it is none."""
    if member.record.kind == OTHER:
        return "is of a kind that is not read"
    try:
        decode(member.record, field)
    except BadRecord as error:
        return str(error).removeprefix(f"{member.record.where}: ")
    return None


def check_headers(file: File) -> None:
    with _entries(file) as entries:
        for _ in entries:
            pass
