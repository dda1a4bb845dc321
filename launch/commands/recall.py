"""Write the recall task as shards, to watch a memory learn."""

import argparse

from longcarry.configs.errors import UserError
from longcarry.launch.arguments import local_path, positive

FURTHEST = 2**26  # tokens; each document is made in memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", type=local_path, required=True, help="a new or empty folder")
    parser.add_argument("--tokenizer", metavar="NAME", default="bytes", help="a hub name or a folder (%(default)s)")
    parser.add_argument("--documents", metavar="N", type=positive, default=20_000, help="(%(default)s)")
    parser.add_argument(
        "--nearest", metavar="N", type=positive, default=64, help="tokens from key to answer (%(default)s)"
    )
    parser.add_argument("--furthest", metavar="N", type=positive, default=96, help="(%(default)s)")
    parser.add_argument("--seed", metavar="N", type=positive, default=1, help="(%(default)s)")


def run(options: argparse.Namespace) -> None:
    if options.nearest > options.furthest:
        raise UserError(f"--nearest {options.nearest} lies beyond --furthest {options.furthest}")
    if options.furthest > FURTHEST:
        raise UserError(f"--furthest may be at most {FURTHEST:,}")

    from longcarry.data.prepare.recall import Recall
    from longcarry.data.shards.writer import write_shards
    from longcarry.data.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(options.tokenizer)
    documents = Recall(tokenizer).documents(options.documents, options.nearest, options.furthest, options.seed)
    manifest = write_shards(documents, options.out, tokenizer)
    print(f"{options.out}: {manifest.documents:,} documents, {manifest.tokens:,} tokens")
