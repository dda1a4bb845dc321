"""How much text each token stands for, so that losses under different tokenizers can be compared."""

import json
import re

import numpy as np
import tokenizers

from longcarry.data.tokenizer import SPEC, Tokenizer


def token_bytes(tokenizer: Tokenizer) -> np.ndarray:
    """UTF-8 bytes, by id. The EOS has none."""
    sizes = np.ones(tokenizer.vocab_size, np.int64)
    if tokenizer.files:
        text = tokenizer.files[SPEC].decode("utf-8-sig")
        spec = json.loads(text)
        # Decoding would not do: a token can hold a part of a character.
        a_letter_a_byte = "ByteLevel" in json.dumps([spec["decoder"], spec["pre_tokenizer"]])
        for piece, number in tokenizers.Tokenizer.from_str(text).get_vocab().items():
            as_text = re.sub(r"^<0x[0-9A-F]{2}>$|▁", " ", piece)
            sizes[number] = len(piece) if a_letter_a_byte else len(as_text.encode())
        for added in spec["added_tokens"]:
            sizes[added["id"]] = len(added["content"].encode())
    sizes[tokenizer.eos_id] = 0
    return sizes
