"""Which files `longcarry shard` reads, and in which format. A name tells the format, or else the user must."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from longcarry.configs.errors import UserError
from longcarry.data.files.compression import TAR_SUFFIXES
from longcarry.data.files.listing import each_once, files_by_pattern, real_path
from longcarry.data.files.storage import File
from longcarry.data.formats.names import BY_SUFFIX, OF_TOKENS, SUFFIXES, WITH_FIELDS
from longcarry.data.formats.tars import may_have_fields
from longcarry.data.prepare.documents import format_of
from longcarry.data.prepare.token_files import index_path_of
from longcarry.data.shards.manifest import MANIFEST

FILES_NAMED = 5
NOT_READ = {
    **dict.fromkeys([".zip", ".7z", ".rar", ".lz4", ".lzma", ".br"], "unpack it"),
    **dict.fromkeys([".pdf", ".doc", ".docx", ".epub"], "extract its text into a .txt file"),
    **dict.fromkeys([".xls", ".xlsx", ".ods"], "save it as CSV, in UTF-8"),
}
DATASETS_RECORDS = {"dataset_info.json", "state.json", "dataset_dict.json"}
HELD_OUT_TOKENS = re.compile(r"(^|[/_])val(_\d+)?\.(bin|npy)$")  # as nanoGPT and llm.c name them
PART_OF_SPLIT = re.compile(r"(-\d+-of-\d+)?\.arrow$")


def input_files(inputs: Sequence[str], out: Path, format: str | None = None) -> list[File]:
    """The inputs' files, without the command's own output, and without those that only describe others."""
    inside = f"{real_path(str(out))}/"
    format = "jsonl" if format == "json" else format
    groups = {}
    for pattern, found in files_by_pattern(inputs).items():
        # An empty file, such as Spark's _SUCCESS, is not held to the format.
        outside = (file for file in found if not real_path(file.path).startswith(inside))
        groups[pattern] = [file._replace(format=format) if file.size else file for file in outside]
    companions = _companions(file for files in groups.values() for file in files)
    for pattern, files in groups.items():
        _refuse_own_shards(files)
        _refuse_several_splits(pattern, files)
        groups[pattern] = [file for file in files if file.path not in companions]
        _refuse_held_out_tokens(pattern, groups[pattern])
        _refuse_strays(pattern, groups[pattern], format)
    files = each_once(groups.values())
    _refuse_unknown(files)
    return files


def require_options_used(files: list[File], field: str | None, member: str | None, trains_tokenizer: bool) -> None:
    """An option that no file has a use for shows that the files are not what the user takes them for."""
    formats = {format_of(file) for file in files if file.size}
    example = next((file for file in files if file.size), None)
    if example is None:
        return
    read_as = f"{example.path} is read as {format_of(example)}"
    if member is not None and "tar" not in formats:
        raise UserError(f"--member is for tars, and {read_as}; leave out --member, or pass --format tar")
    if field is not None and formats.isdisjoint(WITH_FIELDS) and not ("tar" in formats and may_have_fields(member)):
        raise UserError(
            f"--field {field} has no use: {read_as}, which has no fields here. "
            "Leave out --field, or say what the file is, as with --format jsonl or --format csv"
        )
    if trains_tokenizer and not formats.isdisjoint(OF_TOKENS):
        raise UserError("a tokenizer is trained on text, not on token ids; name theirs with --tokenizer")


def identities(files: list[File]) -> list[tuple]:
    """What a folder of shards records of its input."""
    return [(file.path, file.size, file.version, format_of(file)) for file in files]


def _companions(files: Iterable[File]) -> set[str | None]:
    """The paths at which the files' makers keep their indexes and records."""
    paths: set[str | None] = set()
    for file in files:
        if file.kind == ".arrow" and format_of(file) == "arrow":
            folder = file.path.rpartition("/")[0]
            folders = (folder, folder.rpartition("/")[0])
            paths.update(f"{one}/{name}" for one in folders for name in DATASETS_RECORDS)
        elif file.kind == ".bin" and format_of(file) in OF_TOKENS:
            paths.add(index_path_of(file))
        elif file.kind == ".npy" and format_of(file) in OF_TOKENS:
            paths.add(f"{file.path.removesuffix('.npy')}.csv.gz")  # where OLMo's documents came from
    return paths


def _refuse_own_shards(files: list[File]) -> None:
    paths = {file.path for file in files}
    for file in files:
        folder = file.path.rpartition("/")[0]
        if file.path.endswith(".index.npy") and f"{folder}/{MANIFEST}" in paths:
            raise UserError(f"{folder} holds shards already; train on them with data.train={folder}")


def _refuse_several_splits(pattern: str, files: list[File]) -> None:
    """A folder of `datasets` holds its test split, and the results of `map`, beside the split to train on."""
    if not any(file.path.rpartition("/")[2] in DATASETS_RECORDS for file in files):
        return
    globs = {PART_OF_SPLIT.sub(_any_part, file.path) for file in files if file.kind == ".arrow"}
    if len(globs) > 1:
        choices = _some([shlex.quote(glob) for glob in sorted(globs, key=lambda glob: ("train" not in glob, glob))])
        raise UserError(f"{pattern} holds several splits, or tables made from them. Give those to train on: {choices}")


def _refuse_held_out_tokens(pattern: str, files: list[File]) -> None:
    held_out = next((file for file in files if HELD_OUT_TOKENS.search(file.path)), None)
    if held_out and any("train" in file.path.rpartition("/")[2] and file.kind == held_out.kind for file in files):
        glob = shlex.quote(f"{_common_folder(files)}/**/*train*{held_out.kind}")
        raise UserError(f"{pattern} holds the held-out {held_out.path} beside the tokens to train on; give {glob}")


def _any_part(found: re.Match[str]) -> str:
    return "-*-of-*.arrow" if found[1] else ".arrow"


def _refuse_strays(pattern: str, files: list[File], format: str | None) -> None:
    """A README or a backup beside files of many documents is seldom meant, and any file can pass for token ids."""
    if format and format not in OF_TOKENS:
        return
    wanted = {"tokens"} if format else SUFFIXES.keys() - {"text"}
    many = [file for file in files if BY_SUFFIX.get(file.kind) in wanted]
    strays = [file for file in files if BY_SUFFIX.get(file.kind) not in wanted and file.size]
    if not (many and strays):
        return
    folder = _common_folder(files)
    names = _some(sorted(file.path.removeprefix(f"{folder}/") for file in strays))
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
    raise UserError(f"the name does not tell the format of {_some([file.path for file in unknown])}. {advice}")


def _common_folder(files: list[File]) -> str:
    return os.path.commonprefix([file.path for file in files]).rpartition("/")[0]  # noqa: RUF071, for URLs


def _glob(folder: str, files: list[File]) -> str:
    """Quoted for a shell: all files below the folder that end as one of these does."""
    endings = sorted({_ending(file) for file in files})
    ending = endings[0] if len(endings) == 1 else f"{{{','.join(endings)}}}"
    return shlex.quote(f"{folder}/**/*{ending}")


def _ending(file: File) -> str:
    """Its kind and compression, as they are spelt."""
    suffixes = Path(file.path).suffixes
    return "".join(suffixes[-2 if file.compression and suffixes[-1].lower() not in TAR_SUFFIXES else -1 :])


def _some(names: list[str]) -> str:
    more = f" and {len(names) - FILES_NAMED:,} more" if len(names) > FILES_NAMED else ""
    return ", ".join(names[:FILES_NAMED]) + more
