"""Turn text, JSON, tables, tars and other trainers' token files into WebDataset shards of tokens."""

import argparse
import re

from longcarry.configs.errors import UserError
from longcarry.data.formats.names import SUFFIXES
from longcarry.launch.arguments import local_path, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_either = parser.add_mutually_exclusive_group(required=True).add_argument
    add("inputs", metavar="INPUT", nargs="+", help="files, folders, globs or brace patterns, as paths or URLs")
    add("--out", metavar="DIR", type=local_path, required=True, help="a new or empty folder, or an unfinished one")
    add_either("--tokenizer", metavar="NAME", help="a hub name, a folder, or `bytes`")
    add_either(
        "--train-tokenizer", metavar="SIZE", type=positive, help="train a BPE tokenizer on the input, and use it"
    )
    add("--eos", metavar="TOKEN", help="the token that closes a document (<|endoftext|>, if it exists)")
    add("--format", choices=list(SUFFIXES), metavar="NAME", help="of every input, whatever its name: %(choices)s")
    add("--field", help="the field or column that holds the text, such as doc.text (text)")
    add("--ids", action=argparse.BooleanOptionalAction, help="whether the input holds --tokenizer's ids, not text")
    add("--member", metavar="EXTENSION", help="the member of a tar's samples that holds the text, such as txt")
    add("--shuffle", action="store_true", help="shuffle the files, and the documents of each 100 million tokens")
    add("--held-out", metavar="SHARE", type=share, default=0.0, help="of the documents, for DIR/validation: 0.001")
    add("--seed", type=int, default=0, help="of the shuffle and the held-out split (%(default)s)")
    add("--skip-bad", action="store_true", help="name, count and leave out bad records, instead of stopping")
    add("--shard-tokens", metavar="N", type=positive, help="tokens in a shard (100 million)")
    add("--workers", metavar="N", type=positive, help="processes that tokenise (one a core)")
    add("--task", metavar="I/N", type=task, default=(0, 1), help="do share I of N, from 0; shard.sbatch sets it")


def share(text: str) -> float:
    number = float(text)
    if not 0 <= number < 1:
        raise argparse.ArgumentTypeError("give a share below 1, such as 0.001")
    return number


def task(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or int(found[1]) >= int(found[2]):
        raise argparse.ArgumentTypeError("give I/N with I from 0 to N - 1, such as 0/4")
    return int(found[1]), int(found[2])


def run(options: argparse.Namespace) -> None:
    from longcarry.configs.output import require_empty
    from longcarry.data.prepare.inputs import input_files, require_options_used
    from longcarry.data.prepare.settings import Settings
    from longcarry.data.prepare.sharding import VALIDATION, ShardingJob, claim_output, trained_tokenizer
    from longcarry.data.shards.inspection import summary_line
    from longcarry.data.shards.manifest import Manifest
    from longcarry.data.tokenizer import load_tokenizer

    if options.eos and options.train_tokenizer:
        raise UserError("a trained tokenizer's EOS is <|endoftext|>; leave out --eos")
    if options.ids and options.train_tokenizer:
        raise UserError("a tokenizer is trained on text, not on token ids; name theirs with --tokenizer")
    out = options.out
    files = input_files(options.inputs, out, options.format)
    if not files:  # every input lies inside the output folder
        require_empty(out)
    trains_tokenizer = options.train_tokenizer is not None
    require_options_used(files, options.field, options.member, trains_tokenizer)
    given = {key: getattr(options, key) for key in Settings._fields}
    settings = Settings(**{key: value for key, value in given.items() if value is not None})

    if trains_tokenizer:
        claim_output(out)
        tokenizer = trained_tokenizer(files, out, settings, options.train_tokenizer)
    else:
        tokenizer = load_tokenizer(options.tokenizer, options.eos)  # first, so that a wrong name leaves no folder
        claim_output(out)
    job = ShardingJob(files, out, tokenizer, settings, options.skip_bad, trains_tokenizer)
    mine, tasks = options.task
    manifest = job.run(mine, tasks, options.workers)

    if manifest is None:
        print(f"{out}: task {mine} is done; other tasks have {len(job.unfinished())} of {len(job.parts)} parts to go")
        return
    print(f"{out}: {summary_line(manifest)}")
    if settings.held_out:
        held_out = Manifest.find(out / VALIDATION)
        summary = summary_line(held_out) if held_out else "not written, as no document was held out"
        print(f"{out / VALIDATION}: {summary}")
