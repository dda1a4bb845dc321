"""Measure how much text each token stands for, so that losses under different tokenizers can be compared."""

import json

import numpy as np

from longcarry.data.tokenizer import Tokenizer
from longcarry.data.tokenizer.spec import BYTE_TOKEN


def token_bytes(tokenizer: Tokenizer) -> np.ndarray:
    """Return each token's size in bytes of UTF-8, by id. The EOS and the BOS have the size 0."""
    spec = tokenizer.spec()
    model = spec.tree["model"]
    # Decoding would not do, as a token can hold a part of a character. In a byte-level piece, each letter is a byte.
    is_byte_level = "ByteLevel" in json.dumps([spec.tree.get("decoder"), spec.tree.get("pre_tokenizer")])
    prefix = model.get("continuing_subword_prefix")
    sizes = np.ones(tokenizer.vocab_size, np.int64)
    for piece, number in spec.ids.items():
        if prefix:  # a piece without it begins a word, and stands for the space before that too
            piece = piece.removeprefix(prefix) if piece.startswith(prefix) else f" {piece}"
        if is_byte_level:
            sizes[number] = len(piece)
        elif not BYTE_TOKEN.fullmatch(piece):
            sizes[number] = len(piece.replace("▁", " ").encode())
    for added in spec.added:
        sizes[spec.ids[added["content"]]] = len(added["content"].encode())
    sizes[tokenizer.eos_id] = 0
    if tokenizer.bos_id is not None:
        sizes[tokenizer.bos_id] = 0
    return sizes
