"""Decide which member of each WebDataset sample holds its document, and refuse a tar in which that is in doubt."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from longcarry.configs.errors import UserError
from longcarry.data.files.storage import File, OnRead, ignore_progress
from longcarry.data.formats.fields import DEFAULT_FIELD
from longcarry.data.formats.names import many_documents_in
from longcarry.data.formats.records import BadRecord, Record, decode
from longcarry.data.formats.tar_members import (
    CHOOSE,
    OTHER,
    Member,
    kind_of,
    read_members,
    require_one_document,
    sample_and_extension,
)

# Members that describe the tar itself, and so need not belong to a sample that has a document.
ABOUT_THE_TAR = re.compile(
    r"(^|/)((readme|licen[cs]e|copying|notice|citation|changelog|checksums|(md5|sha\d+)sums?)([-_.][^/]*)?"
    r"|([^/.]*[-_])?(meta|metadata|manifest|index|info|dataset|stats|config|success)(\.(json|ya?ml|toml))?"
    r"|metadata\.jsonl)$",
    re.IGNORECASE,
)
# A document must be found within so many members, and so many bytes.
FIRST_MEMBERS = 256
FIRST_BYTES = 2**25


class MemberChoice(NamedTuple):
    """Which members hold the documents."""

    pattern: str | None  # the user's `member`
    kind: str
    extension: str  # of the first document
    unrelated: tuple[str, ...] = ()  # the extensions in its sample that hold no document, such as meta.json


class _Candidate(NamedTuple):
    member: Member
    document: str | np.ndarray


def choose_members(files: list[File], pattern: str | None, field: str) -> tuple[MemberChoice, Record | None]:
    """Choose by the first sample that has a document, and return that document's record too.

    `documents_in` then checks that every other sample agrees with the choice.
    """
    candidates: list[_Candidate] = []
    first_blank = None
    faults: list[tuple[Member, BadRecord]] = []
    extensions: Counter[str] = Counter()
    for member in _first_members(files, pattern):
        extensions[member.extension] += 1
        if candidates and member.sample != candidates[0].member.sample:
            continue
        try:
            document = decode(member.record, field)
        except BadRecord as error:
            faults.append((member, error))
            continue
        if not _is_blank(document):
            candidates.append(_Candidate(member, document))
        elif first_blank is None:
            first_blank = member

    if candidates:
        chosen = _best_candidate(files[0], candidates, extensions)
    elif first_blank:
        chosen = first_blank
    elif faults:
        _, first_error = faults[0]
        raise UserError(f"{first_error}. If the documents are in other members, {CHOOSE}")
    else:
        return MemberChoice(pattern, "txt", "txt"), None
    _check_choice(files[0], chosen, pattern, field)
    unrelated = sorted(member.extension for member, _ in faults if member.sample == chosen.sample)
    return MemberChoice(pattern, chosen.record.kind, chosen.extension, tuple(unrelated)), chosen.record


def first_records(files: list[File], choice: MemberChoice) -> Iterator[Record]:
    """Yield the records of the chosen kind that are among the first members."""
    return (member.record for member in _first_members(files, choice.pattern) if member.record.kind == choice.kind)


def documents_in(file: File, choice: MemberChoice, field: str, on_read: OnRead = ignore_progress) -> Iterator[Member]:
    """Yield the members that hold documents. The members of a sample need not be adjacent."""
    members = read_members(file, choice.pattern, on_read)
    if choice.pattern:
        return _all_of_one_kind(file, members, choice.kind)
    return _one_per_sample(file, members, choice, field)


def _first_members(files: list[File], pattern: str | None) -> Iterator[Member]:
    members = chain.from_iterable(read_members(file, pattern) for file in files)
    readable = (member for member in members if member.record.kind != OTHER)
    size = 0
    for member in islice(readable, FIRST_MEMBERS):
        yield member
        size += len(member.record.data)
        if size > FIRST_BYTES:
            return


def _is_blank(document: str | np.ndarray) -> bool:
    if isinstance(document, str):
        return not document.strip()
    return len(document) == 0


def _best_candidate(file: File, candidates: list[_Candidate], extensions: Counter[str]) -> Member:
    """A sample may hold the same document in two forms. Take the form that more samples have."""
    ranked = sorted(candidates, key=lambda found: (-extensions[found.member.extension], found.member.record.kind))
    best = ranked[0]
    kind = best.member.record.kind
    for other, document in ranked:
        if other.record.kind != kind and not _are_equal(document, best.document):
            raise UserError(
                f"{file.path}: the documents could be its .{kind} or its .{other.record.kind} members; {CHOOSE}"
            )
    return best.member


def _are_equal(one: str | np.ndarray, other: str | np.ndarray) -> bool:
    return type(one) is type(other) and bool(np.array_equal(one, other))


def _check_choice(file: File, chosen: Member, pattern: str | None, field: str) -> None:
    """Refuse a choice that shows the tar not to be what the user takes it for."""
    kind = chosen.record.kind
    is_assumed_text = kind == "txt" and kind_of(chosen.extension) is None
    format = many_documents_in(chosen.record.data) if is_assumed_text else None
    if format:
        raise UserError(
            f"{chosen.record.where}: holds many documents; unpack it, for `longcarry shard --format {format}`"
        )
    if field != DEFAULT_FIELD and not pattern and not kind.startswith("json"):
        raise UserError(
            f"{file.path}: its documents are .{kind} members, which have no field {field!r}; "
            f"leave out the field, or {CHOOSE}"
        )


def _all_of_one_kind(file: File, members: Iterator[Member], kind: str) -> Iterator[Member]:
    """Yield every member that the user's pattern chose, as long as they are of one kind.

    An unknown extension is read as text. It is refused in a sample that also has a known one, where it is more likely
    a label beside a caption than a second document.
    """
    known_by_sample: dict[str, bool] = {}
    for member in members:
        is_known = kind_of(member.extension) is not None
        first_is_known = known_by_sample.setdefault(member.sample, is_known)
        if member.record.kind not in (kind, "fault") or is_known != first_is_known:
            raise UserError(
                f"{file.path}: the chosen members are of mixed kinds, such as {member.name} beside .{kind} documents; "
                f"{CHOOSE}, and end it with one extension"
            )
        yield member


def _one_per_sample(file: File, members: Iterator[Member], choice: MemberChoice, field: str) -> Iterator[Member]:
    """Yield each sample's document, and refuse a sample that has two or none."""
    kind = choice.kind
    # All three are by sample. A sample leaves the last two as soon as its document is found.
    taken: dict[str, str] = {}  # the name of its document
    strays: dict[str, str] = {}  # the name of a member of another kind
    bad: dict[str, Member] = {}  # a member of the right kind and another extension, which cannot be decoded
    for member in members:
        is_of_kind = member.record.kind in (kind, "fault") and member.extension not in choice.unrelated
        if not is_of_kind:
            if member.sample not in taken and not _only_describes_the_tar(member, field):
                strays[member.sample] = member.name
            continue
        fault = None if member.extension == choice.extension else _fault(member, field)
        if fault:
            if member.sample not in taken and not ABOUT_THE_TAR.search(member.name):
                bad[member.sample] = member._replace(record=Record.fault(member.record.where, fault))
            continue
        if member.sample in taken:
            other = taken[member.sample]
            _, extension = sample_and_extension(other)
            raise UserError(
                f"{file.path}: the members {other} and {member.name} belong to one sample; "
                f"{CHOOSE}: `{extension}` takes one of them, and `*{kind}` takes both"
            )
        taken[member.sample] = member.name
        strays.pop(member.sample, None)
        bad.pop(member.sample, None)
        yield member

    for sample, member in bad.items():
        strays.pop(sample, None)
        yield member
    for name in strays.values():
        require_one_document(file, name)
    if strays:
        raise UserError(
            f"{file.path}: the member {min(strays.values())} would be left out, as {len(strays):,} of "
            f"{len(strays) + len(taken):,} samples have no document in .{kind}; {CHOOSE}"
        )


def _only_describes_the_tar(member: Member, field: str) -> bool:
    """Whether it is named like a README or a manifest, and does not decode as a document."""
    return bool(ABOUT_THE_TAR.search(member.name) and _fault(member, field))


def _fault(member: Member, field: str) -> str | None:
    """Say why a member is not a document, or return None if it is one."""
    if member.record.kind == OTHER:
        return "is of a kind that is not read"
    try:
        decode(member.record, field)
    except BadRecord as error:
        return str(error).removeprefix(f"{member.record.where}: ")
    return None
