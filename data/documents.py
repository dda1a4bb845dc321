"""Documents from users' files: a text file is one, and so is each line of JSON Lines."""

import glob
import json
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from longcarry.configs.errors import UserError

JSON_LINES = {".jsonl", ".ndjson", ".json"}
NOT_TEXT = {".tar", ".gz", ".zst", ".bz2", ".xz", ".zip", ".parquet", ".arrow", ".npy", ".pdf"}


def find_files(inputs: Sequence[str]) -> list[Path]:
    """The files that paths, folders and globs name, each once. Folders give their visible files, sorted."""
    files: dict[Path, Path] = {}
    for given in inputs:
        matches = [given] if Path(given).exists() else sorted(glob.glob(given, recursive=True))  # noqa: PTH207
        found = [file for match in matches for file in _files_in(Path(match))]
        if not found:
            raise UserError(f"{given} matches no file")
        for file in found:
            if file.suffix.lower() in NOT_TEXT:
                raise UserError(f"{file}: cannot read {file.suffix} files; give plain text files or JSON Lines")
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [file for child in sorted(path.iterdir()) if not child.name.startswith(".") for file in _files_in(child)]


def read_documents(path: Path, field: str = "text") -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            if path.suffix.lower() not in JSON_LINES:
                yield file.read()
                return
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield _text_of(line, field, f"{path}, line {number}")
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise UserError(f"{path} is not UTF-8 text (it holds the byte {byte:#04x}); save it as UTF-8") from None


def _text_of(line: str, field: str, where: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(f"{where}: not JSON ({error.msg}); JSON Lines holds one whole object a line") from None
    if not isinstance(record, dict):
        raise UserError(f"{where}: not a JSON object; JSON Lines holds one object a line")
    if field not in record:
        raise UserError(f"{where}: no field {field!r}; choose one of {list(record)} with --field")
    if not isinstance(text := record[field], str):
        raise UserError(f"{where}: the field {field!r} holds {json.dumps(text)[:40]}, not text")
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
