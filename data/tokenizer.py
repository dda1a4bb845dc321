"""Text to token ids: the built-in `bytes`, or a Hugging Face tokenizer from a folder or the hub."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import numpy as np
import tokenizers

from longcarry.configs.errors import UserError
from longcarry.data.manifest import TokenizerRecord

SEPARATOR = "<|endoftext|>"
SPEC, SETTINGS = "tokenizer.json", "tokenizer_config.json"

# The library takes some hundred bytes for each character that it is given at once.
PIECE, PIECES_AT_ONCE, CONTEXT = 2**17, 16, 256
WORD_END = re.compile(r"(?<=\w)\W")


class Tokenizer(NamedTuple):
    name: str
    fingerprint: str  # equal for tokenizers that give equal ids, wherever they were loaded from
    vocab_size: int
    eos_id: int
    encode: Callable[[list[str]], list[np.ndarray]]  # adds no special token, and finds none in the text
    decode: Callable[[Sequence[int]], str]
    files: dict[str, bytes]  # what a folder must hold to load it


def _encode_bytes(texts: list[str]) -> list[np.ndarray]:
    return [np.frombuffer(text.encode(), np.uint8) for text in texts]


def _decode_bytes(ids: Sequence[int]) -> str:
    return bytes(ids).decode(errors="replace")


BYTES = Tokenizer("bytes", "bytes", 257, 256, _encode_bytes, _decode_bytes, {})


class _Codec:
    def __init__(self, spec: bytes) -> None:
        self.spec = spec

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return _Codec, (self.spec,)  # the library's own copy would forget `encode_special_tokens`

    @cached_property
    def library(self) -> Any:
        library = tokenizers.Tokenizer.from_str(self.spec.decode("utf-8-sig"))
        library.no_truncation()
        library.no_padding()
        library.encode_special_tokens = True
        return library

    def decode(self, ids: Sequence[int]) -> str:
        return self.library.decode(ids, skip_special_tokens=False)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        short = iter(self._ids([text for text in texts if len(text) <= PIECE]))
        return [next(short) if len(text) <= PIECE else self._encode_long(text) for text in texts]

    def _ids(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self.library.encode_batch_fast(texts, add_special_tokens=False)
        return [np.fromiter(encoding.ids, np.uint32, len(encoding)) for encoding in encodings]

    def _encode_long(self, text: str) -> np.ndarray:
        pieces, parts = self._pieces(text), []
        while some := list(islice(pieces, PIECES_AT_ONCE)):
            encoded = self._ids([piece for piece, _ in some])
            parts += [ids[context:] for ids, (_, context) in zip(encoded, some, strict=True)]
        return np.concatenate(parts)

    def _pieces(self, text: str) -> Iterator[tuple[str, int]]:
        """Each with how many of its ids to drop. It opens with the last one's end: a text's first word is special."""
        begin = context = 0
        while len(text) - begin > PIECE:
            end, overlap = self._seam(text, begin + PIECE // 2)
            yield text[begin:end], context
            begin, context = end - CONTEXT if overlap else end, overlap
        yield text[begin:], context

    def _seam(self, text: str, after: int) -> tuple[int, int]:
        """The end of a word that no token crosses, and the ids in the context before it. Failing that, any place."""
        for found in islice(WORD_END.finditer(text, after, after + PIECE // 2), 64):
            end = found.start()
            left, both = self._ids([text[end - CONTEXT : end], text[end - CONTEXT : end + CONTEXT]])
            if np.array_equal(left, both[: len(left)]):
                return end, len(left)
        return after, 0


def load_tokenizer(name: str, eos: str | None = None) -> Tokenizer:
    """`eos` names the token that closes a document, where the tokenizer's own choice will not do."""
    if name == BYTES.name:
        if eos:
            raise UserError(f"the bytes tokenizer has one EOS, id {BYTES.eos_id}; leave out --eos")
        return BYTES
    files = {SPEC: _read(name, SPEC)}
    with suppress(UserError):
        files[SETTINGS] = _read(name, SETTINGS)
    return from_files(name, files, eos)


def from_files(name: str, files: dict[str, bytes], eos: str | int | None = None) -> Tokenizer:
    """`eos` is a token or its id."""
    codec = _Codec(files[SPEC])
    try:
        vocabulary = codec.library.get_vocab()
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"the tokenizer.json of {name} cannot be read: {error}") from None
    if not isinstance(eos, int):
        # Chat models give the end of a turn as their EOS, but were pretrained with the separator.
        token = eos or (SEPARATOR if SEPARATOR in vocabulary else _declared_eos(files))
        if token not in vocabulary:
            raise UserError(f"{name} has no EOS token {token or SEPARATOR!r}; name the document separator with --eos")
        eos = int(vocabulary[token])

    spec = json.loads(files[SPEC])
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in spec["model"].get("merges", [])]
    identity = json.dumps([vocabulary, merges, spec.get("normalizer"), spec.get("pre_tokenizer")], sort_keys=True)
    fingerprint = hashlib.sha256(identity.encode()).hexdigest()
    return Tokenizer(name, fingerprint, max(vocabulary.values()) + 1, eos, codec.encode, codec.decode, files)


def from_record(record: TokenizerRecord, files: dict[str, bytes]) -> Tokenizer:
    return from_files(record.name, files, record.eos_id) if files else BYTES._replace(**record.model_dump())


def _declared_eos(files: dict[str, bytes]) -> str | None:
    token = json.loads(files.get(SETTINGS, b"{}")).get("eos_token")
    return token["content"] if isinstance(token, dict) else token


def _read(name: str, file: str) -> bytes:
    try:
        path = Path(name, file) if Path(name).is_dir() else Path(huggingface_hub.hf_hub_download(name, file))
        return path.read_bytes()
    except Exception as error:  # the hub's errors share no narrower class across its releases
        raise UserError(
            f"cannot get {file} for the tokenizer {name}, which must be `bytes`, a folder or a hub name: {error}"
        ) from None
