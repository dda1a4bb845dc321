"""The records in other tools' WebDataset tars.

The stock reader imports torch, gives no offsets, and takes a cut file for a whole one, so this reads with `tarfile`.
"""

import re
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from longcarry.configs.errors import UserError
from longcarry.data.records import MAX_BYTES, TOO_LONG, BadRecord, Record, decode
from longcarry.data.storage import BLOCK, File, opened

HIDDEN_OR_METADATA = re.compile(r"(^|/)\.[^/]*$|^__[^/]*__(/|$)")
ABOUT_THE_TAR = re.compile(
    r"(^|/)((readme|licen[cs]e|copying|notice|citation|changelog|checksums|(md5|sha\d+)sums?)([-_.][^/]*)?"
    r"|([^/.]*[-_])?(meta|metadata|manifest|index|info|dataset|stats|config|success)(\.(json|ya?ml|toml))?"
    r"|metadata\.jsonl)$",
    re.IGNORECASE,
)
MANY_DOCUMENTS = re.compile(r"\.(jsonl|ndjson|parquet)(\.(gz|zstd?|bz2|xz))?$", re.IGNORECASE)
OTHER = "other"  # the kind of a member that is not read
MEMBERS_TO_JUDGE_BY, BYTES_TO_JUDGE_BY = 256, 2**25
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
    unrelated: tuple[str, ...] = ()  # extensions that were found beside documents and never held one, as meta.json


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
        with opened(file, on_read) as stream, tarfile.open(fileobj=stream, mode=mode, tarinfo=_StrictHeader) as tar:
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


def first_documents(files: list[File], pattern: str | None, field: str) -> tuple[Choice, list[str | np.ndarray]]:
    """The members that the first samples have their documents in, and those documents."""
    found: dict[str, list[str | np.ndarray]] = {}
    samples, extensions, faults, size = set(), set(), [], 0
    members = (member for file in files for member in _members(file, pattern) if member.record.kind != OTHER)
    for _, sample, extension, _, record in islice(members, MEMBERS_TO_JUDGE_BY):
        try:
            document = decode(record, field)
            found.setdefault(record.kind, []).append(document)
            samples.add(sample)
            extensions.add(extension)
        except BadRecord as error:
            faults.append((sample, extension, error))
        if (size := size + len(record.data)) > BYTES_TO_JUDGE_BY:
            break
    if not found:
        if faults:
            raise UserError(f"{faults[0][2]}. If the documents are in other members, {CHOOSE}")
        return Choice(pattern, "txt"), []
    kind = max(sorted(found), key=lambda kind: len(found[kind]))
    for other, documents in found.items():
        is_common = other != kind and 2 * len(documents) > len(found[kind])
        if is_common and not all(map(_same, documents, found[kind])):
            raise UserError(f"{files[0].path}: the documents could be its .{kind} or its .{other} members; {CHOOSE}")
    unrelated = {extension for sample, extension, _ in faults if sample in samples} - extensions
    return Choice(pattern, kind, tuple(sorted(unrelated))), found[kind]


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
    _, kind, unrelated = choice
    taken: dict[str, str] = {}
    strays: dict[str, str] = {}
    for member in members:
        if member.record.kind in (kind, "fault") and member.extension not in unrelated:
            if other := taken.get(member.sample):
                raise UserError(
                    f"{file.path}: the members {other} and {member.name} belong to one sample; "
                    f"{CHOOSE}: `{_split(other)[1]}` takes one of them, and `*{kind}` takes both"
                )
            taken[member.sample] = member.name
            strays.pop(member.sample, None)
            yield member
        elif member.sample not in taken and (not ABOUT_THE_TAR.search(member.name) or _is_document(member, field)):
            strays[member.sample] = member.name
    for name in strays.values():
        _require_one_document(file, name)
    if strays:
        raise UserError(
            f"{file.path}: the member {min(strays.values())} would be left out, as {len(strays):,} of "
            f"{len(strays) + len(taken):,} samples have no document in .{kind}; {CHOOSE}"
        )


def _is_document(member: Member, field: str) -> bool:
    with suppress(BadRecord):
        return member.record.kind != OTHER and decode(member.record, field) is not None
    return False


def check_headers(file: File) -> None:
    with _entries(file) as entries:
        for _ in entries:
            pass
