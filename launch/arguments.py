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


def read_config(source: str, overrides: Sequence[str]) -> Config:
    """As `load_config`, with the vocabulary's size from the shards where the config gives none."""

    def vocab_size_of(data: DataConfig) -> int:
        from longcarry.launch.corpora import vocab_size_for  # slow to import, and seldom needed

        return vocab_size_for(data)

    return load_config(source, overrides, vocab_size_of)


def add_amend(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--amend", action="store_true", help="let the run go on under changes to what it learns")


def add_local_rank(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # deepspeed passes it, and sets LOCAL_RANK too


def local_path(text: str) -> Path:
    """`Path` alone would make a folder named `s3:` of a URL."""
    if is_url(text):
        raise argparse.ArgumentTypeError("give a folder on this machine, not a URL, and copy it there afterwards")
    return Path(text).expanduser()


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError
    return number
