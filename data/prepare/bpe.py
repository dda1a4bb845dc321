"""Train a byte-level BPE tokenizer on a sample of the input."""

import json
from collections.abc import Iterator
from contextlib import suppress

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from tokenizers.trainers import BpeTrainer

from longcarry.configs.errors import UserError
from longcarry.data.files.storage import File
from longcarry.data.formats.records import BadRecord, decode_text
from longcarry.data.loader.shuffle import shuffled
from longcarry.data.prepare.documents import read_records
from longcarry.data.tokenizer import SEPARATOR, SETTINGS, SPEC

SAMPLE_CHARACTERS = 2**28
DOCUMENT_CHARACTERS = 2**16  # taken from each document, so that a few long ones do not decide the vocabulary
FILES_TO_SPREAD_OVER = 256
SIZES = range(257, 2**20 + 1)


def train_bpe(files: list[File], field: str, member: str | None, size: int) -> dict[str, bytes]:
    """Return the new tokenizer's files. `size` counts the 256 bytes and the EOS."""
    if size not in SIZES:
        raise UserError(f"--train-tokenizer takes a size from {SIZES[0]} to {SIZES[-1]:,}")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(vocab_size=size, special_tokens=[SEPARATOR], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_sample(files, field, member), trainer)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SEPARATOR}
    return {SPEC: tokenizer.to_str().encode(), SETTINGS: json.dumps(settings).encode()}


def _sample(files: list[File], field: str, member: str | None) -> Iterator[str]:
    """Yield the beginnings of the files, in a fixed random order. Bad records are left for the sharding to report."""
    left = SAMPLE_CHARACTERS
    for turn in range(len(files)):
        file = files[shuffled(turn, len(files), "bpe")]
        equal_share = left // (len(files) - turn)
        least_share = min(left, SAMPLE_CHARACTERS // FILES_TO_SPREAD_OVER)
        stop = left - max(equal_share, least_share)
        for record in read_records(file, field, member):
            with suppress(BadRecord):
                text = decode_text(record, field)[:DOCUMENT_CHARACTERS]
                yield text
                left -= len(text)
            if left <= stop:
                break
        if left <= 0:
            return
