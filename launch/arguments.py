"""Arguments that several commands take."""

import argparse

from longcarry.configs.load import recipe_names


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help=f"a YAML file, or a recipe: {', '.join(recipe_names())}")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as train.steps=100")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError
    return number
