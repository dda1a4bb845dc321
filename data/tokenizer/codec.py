"""Plain text to ids and back, for texts of any length."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from longcarry.configs.errors import UserError
from longcarry.data.tokenizer.spec import SPEC, Spec, library_of

# The library takes some hundred bytes for each character that it is given at once.
PIECE = 2**17
PIECES_AT_ONCE = 16
CONTEXT = 256
SEAMS_TO_TRY = 64
WORD_END = re.compile(r"(?<=\w)\W")
WORD = re.compile(r"\S{1,256}")


class Unencodable(UserError):
    """Its message goes after the name of the text."""


class ByteCodec:
    def encode(self, texts: list[str]) -> list[np.ndarray | Unencodable]:
        return [self.encode_lossy(text) for text in texts]

    def find_fault(self, text: str) -> Unencodable | None:
        return None

    def encode_lossy(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(ids).decode(errors="replace")


class Codec:
    def __init__(self, spec: Spec, specials: Collection[str]) -> None:
        self._as_shipped = spec.files[SPEC]
        self._for_text = json.dumps(spec.for_text(specials), ensure_ascii=False).encode()
        self._is_special = np.zeros(max(spec.ids.values()) + 1, bool)
        self._is_special[[spec.ids[token] for token in specials]] = True
        self._spellable: set[str] = set()  # characters

    def __getstate__(self) -> dict[str, Any]:
        """A worker builds its own libraries, since a copy of one would forget `encode_special_tokens`."""
        return {key: value for key, value in self.__dict__.items() if key not in ("_strict", "_stock")}

    @cached_property
    def _strict(self) -> Any:
        return library_of(self._for_text)

    @cached_property
    def _stock(self) -> Any:
        return library_of(self._as_shipped)

    def decode(self, ids: Sequence[int]) -> str:
        return self._stock.decode(ids, skip_special_tokens=False)

    def encode_lossy(self, text: str) -> np.ndarray:
        """With the unknown token, or with nothing, for what the tokenizer cannot spell."""
        return _encode(self._stock, [text])[0]

    def encode(self, texts: list[str]) -> list[np.ndarray | Unencodable]:
        encoded = self._attempt(texts)
        return [
            self._fault(text, ids) if ids is None or (not len(ids) and text.strip()) else ids
            for text, ids in zip(texts, encoded, strict=True)
        ]

    def find_fault(self, text: str) -> Unencodable | None:
        """Far faster than encoding, which it does only for a text with a character that cannot be spelt alone."""
        if self._unspellable(text) is None:
            return None
        (ids,) = self.encode([text])
        return ids if isinstance(ids, Unencodable) else None

    def _unspellable(self, text: str) -> str | None:
        if self._spellable.issuperset(text):
            return None
        for character in sorted(set(text) - self._spellable):
            if self._attempt([character])[0] is None:
                return character
            self._spellable.add(character)
        return None

    def _attempt(self, texts: list[str]) -> list[np.ndarray | None]:
        """None for a text that needs the unknown token."""
        try:
            encoded = _encode(self._strict, texts)
        except Exception as error:
            if type(error) is not Exception:  # the library raises this very class where a model has no unknown token
                raise
            return [None] if len(texts) == 1 else [self._attempt([text])[0] for text in texts]
        if encoded and self._is_special[np.concatenate(encoded)].any():
            return [None if self._is_special[ids].any() else ids for ids in encoded]
        return list(encoded)

    def _fault(self, text: str, ids: np.ndarray | None) -> Unencodable:
        if ids is not None:
            return Unencodable(f"holds only text that the tokenizer removes, such as {text.strip()[:20]!r}")
        if character := self._unspellable(text):
            return Unencodable(f"holds {character!r} (U+{ord(character):04X}), which the tokenizer cannot spell")
        words = (found[0] for found in WORD.finditer(text))
        word = next((word for word in words if self._attempt([word])[0] is None), text)
        return Unencodable(f"holds a word that the tokenizer cannot spell, at {word[:40]!r}")


def _encode(library: Any, texts: list[str]) -> list[np.ndarray]:
    short = iter(_ids(library, [text for text in texts if len(text) <= PIECE]))
    return [next(short) if len(text) <= PIECE else _encode_long(library, text) for text in texts]


def _ids(library: Any, texts: list[str]) -> list[np.ndarray]:
    encodings = library.encode_batch_fast(texts, add_special_tokens=False)
    return [np.fromiter(encoding.ids, np.uint32, len(encoding)) for encoding in encodings]


def _encode_long(library: Any, text: str) -> np.ndarray:
    pieces = _pieces(library, text)
    parts = []
    while some := list(islice(pieces, PIECES_AT_ONCE)):
        encoded = _ids(library, [piece for piece, _ in some])
        parts += [ids[context:] for ids, (_, context) in zip(encoded, some, strict=True)]
    return np.concatenate(parts)


def _pieces(library: Any, text: str) -> Iterator[tuple[str, int]]:
    """Each with how many of its ids to drop. It opens with the last one's end: a text's first word is special."""
    begin = context = 0
    while len(text) - begin > PIECE:
        end, overlap = _seam(library, text, begin + PIECE // 2)
        yield text[begin:end], context
        begin = end - CONTEXT if overlap else end
        context = overlap
    yield text[begin:], context


def _seam(library: Any, text: str, after: int) -> tuple[int, int]:
    """A place that no token crosses, at the end of a word if it can be, and the ids in the context before it."""
    word_ends = (found.start() for found in WORD_END.finditer(text, after, after + PIECE // 2))
    for end in chain(islice(word_ends, SEAMS_TO_TRY), range(after, after + CONTEXT)):
        left, both = _ids(library, [text[end - CONTEXT : end], text[end - CONTEXT : end + CONTEXT]])
        if np.array_equal(left, both[: len(left)]):
            return end, len(left)
    return after, 0
