"""How much text each token stands for, so that losses under different tokenizers can be compared."""

import json

import numpy as np

from longcarry.data.tokenizer import Tokenizer
from longcarry.data.tokenizer.spec import BYTE_TOKEN


def token_bytes(tokenizer: Tokenizer) -> np.ndarray:
    """UTF-8 bytes, by id. The EOS and the BOS have none."""
    spec = tokenizer.spec()
    model = spec.tree["model"]
    # Decoding would not do: a token can hold a part of a character.
    a_letter_a_byte = "ByteLevel" in json.dumps([spec.tree.get("decoder"), spec.tree.get("pre_tokenizer")])
    prefix = model.get("continuing_subword_prefix")
    sizes = np.ones(tokenizer.vocab_size, np.int64)
    for piece, number in spec.ids.items():
        if prefix:  # a piece without it begins a word, and stands for the space before that too
            piece = piece.removeprefix(prefix) if piece.startswith(prefix) else f" {piece}"
        if a_letter_a_byte:
            sizes[number] = len(piece)
        elif not BYTE_TOKEN.fullmatch(piece):
            sizes[number] = len(piece.replace("▁", " ").encode())
    for added in spec.added:
        sizes[spec.ids[added["content"]]] = len(added["content"].encode())
    sizes[[number for number in (tokenizer.eos_id, tokenizer.bos_id) if number is not None]] = 0
    return sizes
