"""Turn text files, JSON Lines and Parquet into WebDataset shards of tokens."""

import argparse
from pathlib import Path

from longcarry.launch.arguments import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", metavar="INPUT", nargs="+", help="files, folders or globs")
    parser.add_argument("--out", metavar="DIR", required=True, type=Path, help="a new or empty folder")
    parser.add_argument("--tokenizer", metavar="NAME", required=True, help="a hub name, a folder, or `bytes`")
    parser.add_argument("--field", default="text", help="the field or column that holds the text (%(default)s)")
    parser.add_argument("--eos", metavar="TOKEN", help="the token that closes a document (<|endoftext|>, if it exists)")
    parser.add_argument("--shard-tokens", metavar="N", type=positive, help="tokens in a shard (100 million)")


def run(options: argparse.Namespace) -> None:
    from tqdm import tqdm

    from longcarry.data.documents import find_files, read_documents
    from longcarry.data.tokenizer import load_tokenizer
    from longcarry.data.writer import SHARD_TOKENS, tokenise, write_shards

    files, tokenizer = find_files(options.inputs), load_tokenizer(options.tokenizer, options.eos)
    texts = (text for file in files for text in read_documents(file, options.field))
    with tqdm(tokenise(texts, tokenizer), unit=" documents", disable=None, leave=False) as documents:
        manifest = write_shards(documents, options.out, tokenizer, options.shard_tokens or SHARD_TOKENS)
    print(
        f"{options.out}: {manifest.documents:,} documents, {manifest.tokens:,} tokens, "
        f"{len(manifest.shards):,} shards; vocabulary {tokenizer.vocab_size:,}, EOS {tokenizer.eos_id:,}"
    )
