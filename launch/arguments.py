"""Arguments that several commands take."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from longcarry.configs.data import DataConfig, is_url
from longcarry.configs.errors import UserError
from longcarry.configs.load import load_config, recipe_names
from longcarry.configs.schema import Config
from longcarry.launch.absent import is_absent


def add_config(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    explanation = f"a YAML file, a run folder, or a recipe: {', '.join(recipe_names())}"
    if default:
        parser.add_argument("config", metavar="CONFIG", nargs="?", default=default, help=f"{explanation} (%(default)s)")
    else:
        parser.add_argument("config", metavar="CONFIG", help=explanation)
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as train.steps=100")


def read_config(name: str, overrides: Sequence[str], trust_code: bool = False, needs_data: bool = True) -> Config:
    """Like `load_config`, but a config without `model.vocab_size` gets that from its shards."""

    def vocab_size_of(data: DataConfig) -> int:
        from longcarry.launch.corpora import vocab_size_for  # slow to import, and seldom needed

        source = data.train[min(data.train)]
        if not needs_data and is_absent(source) and not (source.tokenizer or data.tokenizer):
            raise UserError(
                "model.vocab_size is to come from the shards, and there are none yet; give it, or data.tokenizer"
            )
        return vocab_size_for(data)

    return load_config(name, overrides, vocab_size_of, trust_code, needs_data)


def add_amend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--amend", action="store_true", help="let the run go on under changes to what it learns")


def add_trust_code(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust-code", action="store_true", help="run the code of a memory that a saved model holds")


def add_local_rank(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # deepspeed passes it, and sets LOCAL_RANK too


def local_path(text: str) -> Path:
    """Refuse a URL, which `Path` would take for a folder with a name like `s3:`."""
    if is_url(text):
        raise argparse.ArgumentTypeError("give a folder on this machine, not a URL, and copy it there afterwards")
    return Path(text).expanduser()


def positive(text: str) -> int:
    number = int(text)
    if number < 1:
        raise ValueError
    return number


def positive_list(text: str) -> list[int]:
    return [positive(part) for part in text.split(",")]


def positive_number(text: str) -> float:
    number = float(text)
    if not 0 < number < math.inf:
        raise ValueError
    return number
