"""Encode plain text of any length, and decode ids."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import batched, chain, islice
from typing import Any

import numpy as np

from longcarry.configs.errors import UserError
from longcarry.data.tokenizer.spec import SPEC, Spec, library_of

# The library takes some hundred bytes for each character that it is given at once, so a long text is split into pieces.
PIECE = 2**17  # characters
PIECES_AT_ONCE = 16
CONTEXT = 256  # characters on each side of a split, which are encoded to see whether a token crosses it
SPLITS_TO_TRY = 64
WORD_END = re.compile(r"(?<=\w)\W")
WORD = re.compile(r"\S{1,256}")


class Unencodable(UserError):
    """The tokenizer cannot spell a text. The message is written to follow the name of that text."""


class ByteCodec:
    """The codec of the built-in tokenizer, in which each byte of UTF-8 is its own id."""

    def encode(self, texts: list[str]) -> list[np.ndarray | Unencodable]:
        return [self.encode_lossy(text) for text in texts]

    def find_fault(self, text: str) -> Unencodable | None:
        return None

    def encode_lossy(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")


class Codec:
    """Wraps two copies of a Hugging Face tokenizer: the stock one, and a strict one that fails where text is lost."""

    def __init__(self, spec: Spec, specials: Collection[str]) -> None:
        self._stock_json = spec.files[SPEC]
        self._strict_json = json.dumps(spec.strict_tree(specials), ensure_ascii=False).encode()
        self._is_special = np.zeros(max(spec.ids.values()) + 1, bool)
        self._is_special[[spec.ids[token] for token in specials]] = True
        self._spellable: set[str] = set()  # characters that are known to encode

    def __getstate__(self) -> dict[str, Any]:
        """Make each worker build its own copies, because pickling one loses its `encode_special_tokens`."""
        return {key: value for key, value in self.__dict__.items() if key not in ("_strict", "_stock")}

    @cached_property
    def _strict(self) -> Any:
        return library_of(self._strict_json)

    @cached_property
    def _stock(self) -> Any:
        return library_of(self._stock_json)

    def decode(self, ids: Sequence[int]) -> str:
        return self._stock.decode(ids, skip_special_tokens=False)

    def encode_lossy(self, text: str) -> np.ndarray:
        """What the tokenizer cannot spell becomes the unknown token, or is dropped."""
        return _encode(self._stock, [text])[0]

    def encode(self, texts: list[str]) -> list[np.ndarray | Unencodable]:
        results: list[np.ndarray | Unencodable] = []
        for text, ids in zip(texts, self._attempt(texts), strict=True):
            if ids is None:
                results.append(self._spelling_fault(text))
            elif len(ids) == 0 and text.strip():
                example = text.strip()[:20]
                results.append(Unencodable(f"holds only text that the tokenizer removes, such as {example!r}"))
            else:
                results.append(ids)
        return results

    def find_fault(self, text: str) -> Unencodable | None:
        """Check a text far faster than `encode`. It is encoded only if one of its characters cannot be spelt alone."""
        if self._unspellable_character(text) is None:
            return None
        (ids,) = self.encode([text])
        return ids if isinstance(ids, Unencodable) else None

    def _unspellable_character(self, text: str) -> str | None:
        if self._spellable.issuperset(text):
            return None
        for character in sorted(set(text) - self._spellable):
            if self._attempt([character])[0] is None:
                return character
            self._spellable.add(character)
        return None

    def _attempt(self, texts: list[str]) -> list[np.ndarray | None]:
        """Encode strictly, and give None for a text that needs the unknown token."""
        try:
            encoded = _encode(self._strict, texts)
        except Exception as error:
            if type(error) is not Exception:  # the library raises this very class where a model has no unknown token
                raise
            if len(texts) == 1:
                return [None]
            return [self._attempt([text])[0] for text in texts]
        if encoded and self._is_special[np.concatenate(encoded)].any():
            return [None if self._is_special[ids].any() else ids for ids in encoded]
        return list(encoded)

    def _spelling_fault(self, text: str) -> Unencodable:
        character = self._unspellable_character(text)
        if character:
            return Unencodable(f"holds {character!r} (U+{ord(character):04X}), which the tokenizer cannot spell")
        words = (found[0] for found in WORD.finditer(text))
        word = next((word for word in words if self._attempt([word])[0] is None), text)
        return Unencodable(f"holds a word that the tokenizer cannot spell, at {word[:40]!r}")


def _encode(library: Any, texts: list[str]) -> list[np.ndarray]:
    short = iter(_encode_batch(library, [text for text in texts if len(text) <= PIECE]))
    return [next(short) if len(text) <= PIECE else _encode_long(library, text) for text in texts]


def _encode_batch(library: Any, texts: list[str]) -> list[np.ndarray]:
    encodings = library.encode_batch_fast(texts, add_special_tokens=False)
    return [np.fromiter(encoding.ids, np.uint32, len(encoding)) for encoding in encodings]


def _encode_long(library: Any, text: str) -> np.ndarray:
    parts = []
    for batch in batched(_pieces(library, text), PIECES_AT_ONCE):
        encoded = _encode_batch(library, [piece for piece, _ in batch])
        for ids, (_, context_ids) in zip(encoded, batch, strict=True):
            parts.append(ids[context_ids:])
    return np.concatenate(parts)


def _pieces(library: Any, text: str) -> Iterator[tuple[str, int]]:
    """Yield each piece, and how many of its first ids to drop.

    Tokenizers treat a text's first word specially, so a piece repeats the end of the one before it as context.
    """
    begin = 0
    context_ids = 0
    while len(text) - begin > PIECE:
        end, overlap = _find_split(library, text, begin + PIECE // 2)
        yield text[begin:end], context_ids
        begin = end - CONTEXT if overlap else end
        context_ids = overlap
    yield text[begin:], context_ids


def _find_split(library: Any, text: str, after: int) -> tuple[int, int]:
    """Find a place that no token crosses, preferably a word's end. Also count the ids in the context before it."""
    word_ends = (found.start() for found in WORD_END.finditer(text, after, after + PIECE // 2))
    for end in chain(islice(word_ends, SPLITS_TO_TRY), range(after, after + CONTEXT)):
        left, both = _encode_batch(library, [text[end - CONTEXT : end], text[end - CONTEXT : end + CONTEXT]])
        if np.array_equal(left, both[: len(left)]):
            return end, len(left)
    return after, 0
