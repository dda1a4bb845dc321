"""Documents from users' files: a text file is one, and so is each line of JSON Lines and each row of Parquet."""

import glob
import io
import json
import sysconfig
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import pyarrow

from longcarry.configs.errors import UserError

JSON_LINES = {".jsonl", ".ndjson", ".json"}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
NOT_TEXT = {".tar", ".tgz", ".xz", ".zip", ".arrow", ".npy", ".pdf"}


def find_files(inputs: Sequence[str]) -> list[Path]:
    """The files that paths, folders and globs name, each once. Folders give their visible files, sorted."""
    files: dict[Path, Path] = {}
    for given in inputs:
        matches = [given] if Path(given).exists() else sorted(glob.glob(given, recursive=True))  # noqa: PTH207
        found = [file for match in matches for file in _files_in(Path(match))]
        if not found:
            raise UserError(f"{given} matches no file")
        for file in found:
            if (kind := _kind(file)) in NOT_TEXT:
                raise UserError(f"{file}: cannot read {kind} files; give text files, JSON Lines or Parquet")
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [file for child in sorted(path.iterdir()) if not child.name.startswith(".") for file in _files_in(child)]


def _kind(path: Path) -> str:
    """The suffix, or the one before that of a compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def read_documents(path: Path, field: str = "text") -> Iterator[str]:
    try:
        yield from (_parquet if _kind(path) == ".parquet" else _text)(path, field)
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise UserError(f"{path} is not UTF-8 text (it holds the byte {byte:#04x}); save it as UTF-8") from None
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"cannot read {path}: {error}") from None


def _text(path: Path, field: str) -> Iterator[str]:
    with path.open("rb") as raw:
        codec = COMPRESSIONS.get(path.suffix.lower())
        file = io.TextIOWrapper(pyarrow.CompressedInputStream(raw, codec) if codec else raw, "utf-8-sig")
        if _kind(path) not in JSON_LINES:
            yield file.read()
            return
        for number, line in enumerate(file, 1):
            if line.strip():
                yield _from_json(line, field, f"{path}, line {number}")


def _parquet(path: Path, field: str) -> Iterator[str]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        _require(field, file.schema_arrow.names, str(path))
        values = (value for rows in file.iter_batches(256, columns=[field]) for value in rows[0].to_pylist())
        for number, value in enumerate(values, 1):
            yield _as_text(value, field, f"{path}, row {number}")


def _from_json(line: str, field: str, where: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(f"{where}: not JSON ({error.msg}); JSON Lines holds one whole object a line") from None
    if not isinstance(record, dict):
        raise UserError(f"{where}: not a JSON object; JSON Lines holds one object a line")
    _require(field, record, where)
    return _as_text(record[field], field, where)


def _require(field: str, fields: Collection[str], where: str) -> None:
    if field not in fields:
        raise UserError(f"{where}: no field {field!r}; choose one of {list(fields)} with --field")


def _as_text(text: object, field: str, where: str) -> str:
    if not isinstance(text, str):
        raise UserError(f"{where}: the field {field!r} holds {json.dumps(text, default=repr)[:40]}, not text")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{where}: the text holds half of a surrogate pair, {text[error.start]!a}") from None
    return text


def standard_library() -> dict[str, list[Path]]:
    """The running Python's own source, with every 20th file held out."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
    tops = [path for path in sorted(root.iterdir()) if path.name not in left_out]
    files = [file for top in tops for file in (sorted(top.rglob("*.py")) if top.is_dir() else [top])]
    files = [file for file in files if file.suffix == ".py" and left_out.isdisjoint(file.relative_to(root).parts)]
    return {"train": [file for index, file in enumerate(files) if index % 20], "validation": files[::20]}
