"""Arguments that several commands take."""

import argparse

from longcarry.configs.load import recipe_names


def add_config(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    explanation = f"a YAML file, or a recipe: {', '.join(recipe_names())}"
    if default:
        parser.add_argument("config", metavar="CONFIG", nargs="?", default=default, help=f"{explanation} (%(default)s)")
    else:
        parser.add_argument("config", metavar="CONFIG", help=explanation)
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as train.steps=100")


def add_local_rank(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # deepspeed passes it, and sets LOCAL_RANK too


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError
    return number
