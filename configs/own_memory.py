"""A user's own memory: its entry under `model.memories`, and the running of its file.

The entry holds the file's text, so a run, a checkpoint and an export each have all that they need. That text runs only
through `run_code`, which is called for a file that the user names, and for a stored one only at the user's request.
"""

import hashlib
import linecache
import re
import sys
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field

from longcarry.configs.errors import UserError
from longcarry.configs.section import Name, PositiveInt, Section

RESERVED_NAMES = ("dsrn", "moda", "data", "val", "backbone")  # metrics and messages already use these


def _not_reserved(name: str) -> str:
    if not (name.isascii() and name.isidentifier()) or name.lower() in RESERVED_NAMES:
        raise ValueError(f"name a memory in letters, digits and underscores, and not {', '.join(RESERVED_NAMES)}")
    return name


MemoryName = Annotated[str, AfterValidator(_not_reserved)]


class OwnMemoryConfig(Section):
    """Any further keys are the memory's options, which the `Options` class in its file checks."""

    model_config = ConfigDict(extra="allow")

    file: Name
    stride: PositiveInt = 4
    code: tuple[str, ...] = Field((), repr=False)  # the file's lines

    @property
    def digest(self) -> str:
        return hashlib.sha256("\n".join(self.code).encode()).hexdigest()


class NoOptions(Section):
    """For a file without an `Options` class."""


def read_code(path: Path) -> list[str]:
    """The file's lines, decoded as Python itself would."""
    try:
        return decode_source(path.read_bytes()).rstrip("\n").split("\n")
    except (UnicodeDecodeError, SyntaxError) as error:
        raise UserError(f"{path} is not Python source in UTF-8: {error}") from None


def run_code(entry: OwnMemoryConfig) -> None:
    """Import the entry's code as a module, once in a process."""
    if has_run(entry):
        return
    module = ModuleType(_module_name(entry))
    module.__file__ = entry.file
    lines = [f"{line}\n" for line in entry.code]
    # Tracebacks, torch.compile and Triton look for the text by this name, and the file may since have changed or gone.
    linecache.cache[entry.file] = (0, None, lines, entry.file)
    sys.modules[module.__name__] = module
    try:
        exec(compile("".join(lines), entry.file, "exec"), vars(module))
    except BaseException:
        del sys.modules[module.__name__]
        raise


def has_run(entry: OwnMemoryConfig) -> bool:
    return _module_name(entry) in sys.modules


def module_of(name: str, entry: OwnMemoryConfig) -> ModuleType:
    if not entry.code:
        raise UserError(
            f"model.memories.{name} has no code. A config.yaml that lies beside checkpoints or metrics counts as a "
            "run's own, and a file that it names is never run. If you wrote that config, give it another name"
        )
    if not has_run(entry):
        raise UserError(
            f"this model holds the Python code of its memory {name}, which runs only if you ask for it. Read it under "
            f"memories.{name}.code in its config.yaml, checkpoint.json or config.json. If you trust it, add "
            "--trust-code to the command, or trust_code=True to the call"
        )
    return sys.modules[_module_name(entry)]


def options_class(name: str, entry: OwnMemoryConfig) -> type[Section]:
    schema = getattr(module_of(name, entry), "Options", NoOptions)
    if not (isinstance(schema, type) and issubclass(schema, Section)):
        raise UserError(f"Options in {entry.file} must be a subclass of longcarry.configs.section.Section")
    if taken := schema.model_fields.keys() & OwnMemoryConfig.model_fields.keys():
        raise UserError(f"Options in {entry.file} cannot have the key {min(taken)}, which every memory already has")
    return schema


def is_code_key(key: str) -> bool:
    return re.fullmatch(r"model\.memories\.\w+\.code", key) is not None


def _module_name(entry: OwnMemoryConfig) -> str:
    return f"longcarry_memory_{entry.digest}"
