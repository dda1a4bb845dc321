"""Text to token ids: the built-in `bytes`, or a Hugging Face tokenizer from a folder or the hub."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers

from longcarry.configs.errors import UserError

SEPARATOR = "<|endoftext|>"
SPEC, SETTINGS = "tokenizer.json", "tokenizer_config.json"


class Tokenizer(NamedTuple):
    name: str
    fingerprint: str  # equal for tokenizers that give equal ids, wherever they were loaded from
    vocab_size: int
    eos_id: int
    encode: Callable[[list[str]], list[np.ndarray]]  # adds no special token, and finds none in the text
    files: dict[str, bytes]  # what a folder must hold to load it


BYTES = Tokenizer("bytes", "bytes", 257, 256, lambda texts: [np.frombuffer(t.encode(), np.uint8) for t in texts], {})


def load_tokenizer(name: str, eos: str | None = None) -> Tokenizer:
    """`eos` names the token that closes a document, where the tokenizer's own choice will not do."""
    if name == BYTES.name:
        if eos:
            raise UserError(f"the bytes tokenizer has one EOS, id {BYTES.eos_id}; leave out --eos")
        return BYTES
    files = {SPEC: _read(name, SPEC)}
    with suppress(UserError):
        files[SETTINGS] = _read(name, SETTINGS)
    text = files[SPEC].decode("utf-8-sig")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"the tokenizer.json of {name} cannot be read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True

    vocabulary = tokenizer.get_vocab()
    # Chat models give the end of a turn as their EOS, but were pretrained with the separator.
    eos = eos or (SEPARATOR if SEPARATOR in vocabulary else _declared_eos(files))
    if eos not in vocabulary:
        raise UserError(f"{name} has no EOS token {eos or SEPARATOR!r}; name the document separator with --eos")

    def encode(texts: list[str]) -> list[np.ndarray]:
        return [np.array(item.ids, np.uint32) for item in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    spec = json.loads(text)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in spec["model"].get("merges", [])]
    identity = json.dumps([vocabulary, merges, spec.get("normalizer"), spec.get("pre_tokenizer")], sort_keys=True)
    fingerprint = hashlib.sha256(identity.encode()).hexdigest()
    return Tokenizer(name, fingerprint, max(vocabulary.values()) + 1, vocabulary[eos], encode, files)


def _declared_eos(files: dict[str, bytes]) -> str | None:
    token = json.loads(files.get(SETTINGS, b"{}")).get("eos_token")
    return token["content"] if isinstance(token, dict) else token


def _read(name: str, file: str) -> bytes:
    from huggingface_hub import hf_hub_download

    try:
        path = Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file))
        return path.read_bytes()
    except Exception as error:  # the hub's errors share no narrower class across its releases
        raise UserError(
            f"cannot get {file} for the tokenizer {name}, which must be `bytes`, a folder or a hub name: {error}"
        ) from None
