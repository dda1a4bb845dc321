"""Arguments that several commands take."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from longcarry.configs.data import DataConfig, is_url
from longcarry.configs.load import load_config, recipe_names
from longcarry.configs.schema import Config


def add_config(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    explanation = f"a YAML file, a run folder, or a recipe: {', '.join(recipe_names())}"
    if default:
        parser.add_argument("config", metavar="CONFIG", nargs="?", default=default, help=f"{explanation} (%(default)s)")
    else:
        parser.add_argument("config", metavar="CONFIG", help=explanation)
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as train.steps=100")


def read_config(name: str, overrides: Sequence[str], trust_code: bool = False) -> Config:
    """Like `load_config`, but a config without `model.vocab_size` gets that from its shards."""

    def vocab_size_of(data: DataConfig) -> int:
        from longcarry.launch.corpora import vocab_size_for  # slow to import, and seldom needed

        return vocab_size_for(data)

    return load_config(name, overrides, vocab_size_of, trust_code)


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
