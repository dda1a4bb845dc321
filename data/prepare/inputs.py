"""Decide which files `longcarry shard` reads. A file's name must tell its format, unless the user gives one."""

import re
import shlex
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from longcarry.configs.errors import UserError
from longcarry.data.files.compression import TAR_SUFFIXES
from longcarry.data.files.listing import files_by_pattern, real_path, sorted_unique
from longcarry.data.files.storage import File
from longcarry.data.formats.names import BY_SUFFIX, FORMATS_WITH_FIELDS, SUFFIXES, TOKEN_FORMATS
from longcarry.data.formats.tar_members import may_have_fields
from longcarry.data.prepare.documents import format_of
from longcarry.data.prepare.token_files import index_path_of
from longcarry.data.shards.manifest import MANIFEST

FILES_NAMED = 5  # at most, in one message
NOT_READ = {
    **dict.fromkeys([".zip", ".7z", ".rar", ".lz4", ".lzma", ".br"], "unpack it"),
    **dict.fromkeys([".pdf", ".doc", ".docx", ".epub"], "extract its text into a .txt file"),
    **dict.fromkeys([".xls", ".xlsx", ".ods"], "save it as CSV, in UTF-8"),
}
DATASETS_METADATA = {"dataset_info.json", "state.json", "dataset_dict.json"}  # written by the `datasets` library
HELD_OUT_TOKENS = re.compile(r"(^|[/_])val(_\d+)?\.(bin|npy)$")  # as nanoGPT and llm.c name them
PART_OF_SPLIT = re.compile(r"(-\d+-of-\d+)?\.arrow$")


def input_files(inputs: Sequence[str], out: Path, format: str | None = None) -> list[File]:
    """List the inputs' files, leaving out the command's own output and files that only describe others."""
    out_prefix = f"{real_path(str(out))}/"
    if format == "json":
        format = "jsonl"
    groups = {}
    for pattern, found in files_by_pattern(inputs).items():
        # An empty file, such as Spark's _SUCCESS, is not held to the format.
        outside = (file for file in found if not real_path(file.path).startswith(out_prefix))
        groups[pattern] = [file._replace(format=format) if file.size else file for file in outside]
    companions = _companions(chain.from_iterable(groups.values()))
    for pattern, files in groups.items():
        _refuse_own_shards(files)
        _refuse_several_splits(pattern, files)
        groups[pattern] = [file for file in files if file.path not in companions]
        _refuse_held_out_tokens(pattern, groups[pattern])
        _refuse_strays(pattern, groups[pattern], format)
    files = sorted_unique(groups.values())
    _refuse_unknown(files)
    return files


def require_options_used(files: list[File], field: str | None, member: str | None, trains_tokenizer: bool) -> None:
    """Refuse an option that applies to no file, since it shows that the files are not what the user takes them for."""
    formats = {format_of(file) for file in files if file.size}
    example = next((file for file in files if file.size), None)
    if example is None:
        return
    read_as = f"{example.path} is read as {format_of(example)}"
    if member is not None and "tar" not in formats:
        raise UserError(f"--member is for tars, and {read_as}; leave out --member, or pass --format tar")
    has_fields = bool(formats & FORMATS_WITH_FIELDS) or ("tar" in formats and may_have_fields(member))
    if field is not None and not has_fields:
        raise UserError(
            f"--field {field} has no use: {read_as}, which has no fields here. "
            "Leave out --field, or say what the file is, as with --format jsonl or --format csv"
        )
    if trains_tokenizer and not formats.isdisjoint(TOKEN_FORMATS):
        raise UserError("a tokenizer is trained on text, not on token ids; name theirs with --tokenizer")


def identities(files: list[File]) -> list[tuple]:
    """Return what identifies each input, so that a change to any of them is noticed."""
    return [(file.path, file.size, file.version, format_of(file)) for file in files]


def _companions(files: Iterable[File]) -> set[str | None]:
    """Return the paths at which the tools that wrote these files keep their indexes and metadata."""
    paths: set[str | None] = set()
    for file in files:
        if file.kind == ".arrow" and format_of(file) == "arrow":
            split = _parent(file.path)
            for folder in (split, _parent(split)):
                paths.update(f"{folder}/{name}" for name in DATASETS_METADATA)
        elif file.kind == ".bin" and format_of(file) in TOKEN_FORMATS:
            paths.add(index_path_of(file))
        elif file.kind == ".npy" and format_of(file) in TOKEN_FORMATS:
            paths.add(f"{file.path.removesuffix('.npy')}.csv.gz")  # OLMo's list of where its documents came from
    return paths


def _refuse_own_shards(files: list[File]) -> None:
    paths = {file.path for file in files}
    for file in files:
        folder = _parent(file.path)
        if file.path.endswith(".index.npy") and f"{folder}/{MANIFEST}" in paths:
            raise UserError(f"{folder} holds shards already; train on them with data.train={folder}")


def _refuse_several_splits(pattern: str, files: list[File]) -> None:
    """A folder from `datasets` may hold a test split, and the results of `map`, beside the split to train on."""
    if not any(_name(file.path) in DATASETS_METADATA for file in files):
        return
    globs = {PART_OF_SPLIT.sub(_glob_for_parts, file.path) for file in files if file.kind == ".arrow"}
    if len(globs) > 1:
        train_first = sorted(globs, key=lambda glob: ("train" not in glob, glob))
        choices = _list_some([shlex.quote(glob) for glob in train_first])
        raise UserError(f"{pattern} holds several splits, or tables made from them. Give those to train on: {choices}")


def _refuse_held_out_tokens(pattern: str, files: list[File]) -> None:
    held_out = next((file for file in files if HELD_OUT_TOKENS.search(file.path)), None)
    if held_out and any("train" in _name(file.path) and file.kind == held_out.kind for file in files):
        glob = shlex.quote(f"{_common_folder(files)}/**/*train*{held_out.kind}")
        raise UserError(f"{pattern} holds the held-out {held_out.path} beside the tokens to train on; give {glob}")


def _glob_for_parts(found: re.Match[str]) -> str:
    return "-*-of-*.arrow" if found[1] else ".arrow"


def _refuse_strays(pattern: str, files: list[File], format: str | None) -> None:
    """Refuse a README or a backup that lies beside files of many documents, since it is seldom meant as data.

    An explicit format allows them, unless it is a format of token ids: any file at all can be read as those.
    """
    if format and format not in TOKEN_FORMATS:
        return
    wanted = {"tokens"} if format else SUFFIXES.keys() - {"text"}
    many = [file for file in files if BY_SUFFIX.get(file.kind) in wanted]
    strays = [file for file in files if BY_SUFFIX.get(file.kind) not in wanted and file.size]
    if not (many and strays):
        return
    folder = _common_folder(files)
    names = _list_some(sorted(file.path.removeprefix(f"{folder}/") for file in strays))
    texts = [file for file in strays if format_of(file) == "text"]
    only_texts = f" For only its text files, give {_glob(folder, texts)}." if texts else ""
    raise UserError(
        f"{pattern} holds files of many documents, and also {names}, which are of another kind.{only_texts} "
        f"Give {_glob(folder, many)} to leave those out; any that are wanted can be further inputs"
    )


def _refuse_unknown(files: list[File]) -> None:
    unknown = [file for file in files if file.size and not format_of(file)]
    for file in files:
        if file.kind in NOT_READ and not file.format:
            raise UserError(f"{file.path}: cannot read {file.kind} files; {NOT_READ[file.kind]}, or leave it out")
        if file.kind == ".idx" and not file.format:
            raise UserError(f"{file.path} is an index; give the .bin file that it belongs to")
    if not unknown:
        return
    advice = (
        "Pass --format text if each file is one document, or else the format that they have: "
        f"{', '.join(name for name in SUFFIXES if name != 'text')}"
    )
    known = [file for file in files if file.size and format_of(file)]
    if any(format_of(file) != "text" for file in known):  # --format would apply to those too
        advice = "Give each the suffix of its format, such as .txt or .jsonl, or shard them on their own with --format"
    elif known:
        advice += f". To leave them out, give {_glob(_common_folder(known), known)}"
    raise UserError(f"the name does not tell the format of {_list_some([file.path for file in unknown])}. {advice}")


def _common_folder(files: list[File]) -> str:
    """`os.path.commonpath` would not do, as it drops the second slash of a URL."""
    folder = _parent(files[0].path)
    for file in files:
        while folder and not file.path.startswith(f"{folder}/"):
            folder = _parent(folder)
    return folder


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _glob(folder: str, files: list[File]) -> str:
    """Return a glob, quoted for a shell, for all files below the folder that have the suffixes of one of these."""
    endings = sorted({_ending(file) for file in files})
    ending = endings[0] if len(endings) == 1 else f"{{{','.join(endings)}}}"
    return shlex.quote(f"{folder}/**/*{ending}")


def _ending(file: File) -> str:
    """Return the suffixes of the file's format and compression, as they are spelt."""
    suffixes = Path(file.path).suffixes
    has_two = file.compression and suffixes[-1].lower() not in TAR_SUFFIXES
    return "".join(suffixes[-2:] if has_two else suffixes[-1:])


def _list_some(names: list[str]) -> str:
    more = f" and {len(names) - FILES_NAMED:,} more" if len(names) > FILES_NAMED else ""
    return ", ".join(names[:FILES_NAMED]) + more
