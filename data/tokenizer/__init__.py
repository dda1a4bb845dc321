"""Load the built-in `bytes` tokenizer, or a Hugging Face one from a folder or the hub. See docs/tokenizers.md."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ValidationError
from tokenizers.decoders import DecodeStream

from longcarry.configs.errors import UserError
from longcarry.configs.pretrained import GENERATION, file_of, json_object, place_of, stop_ids_of
from longcarry.data.tokenizer.codec import ByteCodec, Codec, Unencodable
from longcarry.data.tokenizer.spec import FILES, SEPARATOR, SPEC, Spec, bytes_spec
from longcarry.data.tokenizer.spec import SETTINGS as SETTINGS

CONVERTED = b"Converted from trained weights"  # in the card of an export that `convert` wrote in version 1


class NoSuchToken(UserError):
    """The tokenizer lacks the token that is to be its EOS or its BOS."""


class TokenizerRecord(BaseModel):
    """What shards, checkpoints and exports record about their tokenizer."""

    name: str
    fingerprint: str  # a digest of its tokenizer.json, as that was saved
    identity: str | None = None  # equal for tokenizers that give equal ids; version 1 recorded none
    vocab_size: int
    eos_id: int
    bos_id: int | None = None  # the first id of every document; version 1 never added one

    def splits_text_as(self, other: "TokenizerRecord") -> bool:
        if self.identity and other.identity:
            return self.identity == other.identity
        return self.fingerprint == other.fingerprint

    def gives_the_ids_of(self, other: "TokenizerRecord") -> bool:
        return self.splits_text_as(other) and (self.eos_id, self.bos_id) == (other.eos_id, other.bos_id)

    def with_identity(self, files: dict[str, bytes]) -> Self:
        """Give a record of version 1 its identity, if these are the files that it was made from."""
        if self.identity:
            return self
        found = _build(Spec(self.name, files), self.eos_id, self.bos_id) if files else BYTES
        if found.fingerprint != self.fingerprint:
            return self
        return self.model_copy(update={"identity": found.identity})

    def __str__(self) -> str:
        bos = "" if self.bos_id is None else f", BOS {self.bos_id}"
        return f"{self.name}{bos} and EOS {self.eos_id}"


class Tokenizer(NamedTuple):
    name: str
    fingerprint: str
    identity: str | None
    vocab_size: int
    eos_id: int
    bos_id: int | None
    codec: Codec | ByteCodec
    files: dict[str, bytes]  # what a folder must hold to load it

    @property
    def record(self) -> TokenizerRecord:
        return TokenizerRecord.model_validate(self._asdict())

    def spec(self) -> Spec:
        return Spec(self.name, {SPEC: bytes_spec()} | self.files)

    def try_encode(self, texts: list[str]) -> list[np.ndarray | Unencodable]:
        """Encode each text as a document, which has the BOS if there is one, and no other special token."""
        return [ids if isinstance(ids, Unencodable) else self.with_bos(ids) for ids in self.codec.encode(texts)]

    def encode(self, texts: list[str], what: str = "a text") -> list[np.ndarray]:
        """Like `try_encode`, but it raises. `what` names the texts in the message."""
        documents = []
        for ids in self.try_encode(texts):
            if isinstance(ids, Unencodable):
                raise Unencodable(f"{what} {ids}")
            documents.append(ids)
        return documents

    def encode_lossy(self, text: str) -> np.ndarray:
        """Encode a document that must be read even if the tokenizer cannot spell all of it."""
        return self.with_bos(self.codec.encode_lossy(text))

    def decode(self, ids: Sequence[int]) -> str:
        return self.codec.decode(ids)

    def decode_stream(self, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
        """Yield the text that each token adds to the prompt's. A part of a character is held back until it is whole."""
        library = self.spec().library
        stream = DecodeStream(prompt)
        for token in tokens:
            try:
                piece = stream.step(library, token) or ""
            except Exception:  # nothing narrower is raised when stray bytes change text that was already given out
                stream = DecodeStream(prompt)
                piece = "\ufffd" + (stream.step(library, token) or "")
            yield piece

    def with_bos(self, ids: np.ndarray) -> np.ndarray:
        """Put the BOS first, unless it is there already or the tokenizer has none."""
        if self.bos_id is None or (len(ids) and ids[0] == self.bos_id):
            return ids
        return np.concatenate([np.array([self.bos_id], np.uint32), ids])

    def require_known_ids(self, ids: np.ndarray, where: str, advice: str = "") -> None:
        """Refuse an id beyond the vocabulary.

        This is never a bad record to skip, because the records that happen to fit would be another tokenizer's too.
        """
        if len(ids) == 0:
            return
        for extreme in (int(ids.min()), int(ids.max())):
            if not 0 <= extreme < self.vocab_size:
                raise UserError(
                    f"{where}: holds the id {extreme}, and {self.name} has {self.vocab_size} tokens; "
                    f"name the tokenizer that made these ids{advice}"
                )

    def without_bos(self) -> "Tokenizer":
        return self._replace(bos_id=None)

    def as_used_in(self, arrays: Iterable[np.ndarray]) -> "Tokenizer":
        """Drop the BOS unless these arrays hold it. Another tool's ids are read as they are, and none is added."""
        has_bos = self.bos_id != self.eos_id and any((ids == self.bos_id).any() for ids in arrays)
        return self if has_bos else self.without_bos()


_BYTES_IDENTITY = Spec("bytes", {SPEC: bytes_spec()}).identity({SEPARATOR})
BYTES = Tokenizer("bytes", "bytes", _BYTES_IDENTITY, 257, 256, None, ByteCodec(), {})


def load_tokenizer(name: str, eos: str | int | None = None) -> Tokenizer:
    """`eos` is the token that closes a document, or its id, and overrides the tokenizer's own choice.

    A folder of shards, or an export, gives the EOS and the BOS that it records.
    """
    if name == BYTES.name:
        if eos not in (None, BYTES.eos_id):
            raise NoSuchToken(f"the bytes tokenizer has one EOS, id {BYTES.eos_id}, and cannot take {eos!r}")
        return BYTES
    record = record_beside(name)
    if record and record.fingerprint == BYTES.fingerprint:
        return load_tokenizer(BYTES.name, eos)
    if record is None:
        return from_files(place_of(name), read_files(name), eos)
    return _build(Spec(record.name, read_files(name)), record.eos_id if eos is None else eos, record.bos_id)


def load_like(name: str, record: TokenizerRecord) -> Tokenizer | None:
    """Load a tokenizer with the record's EOS and BOS. Return None if it does not give the record's ids."""
    try:
        if name == BYTES.name:
            tokenizer = BYTES
        else:
            tokenizer = _build(Spec(place_of(name), read_files(name)), record.eos_id, record.bos_id)
    except NoSuchToken:
        return None
    return tokenizer if tokenizer.record.gives_the_ids_of(record) else None


def from_files(name: str, files: dict[str, bytes], eos: str | int | None = None) -> Tokenizer:
    spec = Spec(name, files)
    return _build(spec, eos, spec.bos_id())


def from_record(record: TokenizerRecord, files: dict[str, bytes]) -> Tokenizer:
    """Skip the digests, because the caller knows that the files are those that the record describes."""
    if not files:
        return BYTES._replace(**record.model_dump())
    spec = Spec(record.name, files)
    codec = Codec(spec, spec.specials(record.eos_id, record.bos_id))
    return Tokenizer(**record.model_dump(), codec=codec, files=files)


def _build(spec: Spec, eos: str | int | None, bos_id: int | None) -> Tokenizer:
    if eos is None:
        eos_id = spec.eos_id()
    elif isinstance(eos, str):
        eos_id = spec.ids.get(eos)
    else:
        eos_id = eos
    if eos_id is None:
        raise UserError(f"{spec.name} has no EOS token {eos or SEPARATOR!r}; name the document separator with --eos")
    for role, number in (("EOS", eos_id), ("BOS", bos_id)):
        if number is not None and number not in spec.tokens:
            raise NoSuchToken(f"{spec.name} has no token with the id {number}, which is to be the {role}")
    specials = spec.specials(eos_id, bos_id)
    return Tokenizer(
        name=spec.name,
        fingerprint=spec.fingerprint(),
        identity=spec.identity(specials),
        vocab_size=max(spec.tokens) + 1,
        eos_id=eos_id,
        bos_id=bos_id,
        codec=Codec(spec, specials),
        files=spec.files,
    )


def read_files(name: str) -> dict[str, bytes]:
    """Read a tokenizer's files from a folder or the hub. Of generation_config.json, only the stop ids are kept."""
    if not file_of(name, SPEC):
        raise UserError(
            f"cannot get {SPEC} for the tokenizer {name}, which must be `bytes`, a folder that holds that file, "
            "or a hub name that is within reach or in the cache"
        )
    files = {}
    for file in FILES:
        path = None if file == GENERATION else file_of(name, file)
        if path:
            files[file] = path.read_bytes()
    stop_ids = stop_ids_of(name)
    if stop_ids:
        files[GENERATION] = json.dumps({"eos_token_id": stop_ids}).encode()
    return files


def record_beside(name: str) -> TokenizerRecord | None:
    """Return the record of its tokenizer that an export or a folder of shards keeps. Other folders have none."""
    path = file_of(name, "config.json")
    if path:
        export = json_object(path.read_bytes(), str(path)).get("longcarry") or {}
        fields = export.get("tokenizer")
    else:
        path = file_of(name, "manifest.json")
        if path is None or b"longcarry-shards" not in path.read_bytes():
            return None
        export = {}
        fields = json_object(path.read_bytes(), str(path)).get("tokenizer")
    if not fields:
        return None
    try:
        record = TokenizerRecord.model_validate(fields | {"name": place_of(name)})
    except (ValidationError, TypeError):
        raise UserError(f"{path} is damaged: it holds no whole record of a tokenizer") from None
    if record.fingerprint == BYTES.fingerprint:
        return record.model_copy(update={"name": BYTES.name})
    # Version 1 recorded no BOS, and its runs had none. A model that it only converted still needs its BOS.
    if export.get("version") == 1 and _was_converted(name):
        return record.model_copy(update={"bos_id": Spec(name, read_files(name)).bos_id()})
    return record


def _was_converted(name: str) -> bool:
    card = file_of(name, "README.md")
    return card is not None and CONVERTED in card.read_bytes()
