"""Read a tokenizer's files: its tokens, which of them are special, and the rules that decide its ids."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from longcarry.configs.errors import UserError
from longcarry.configs.pretrained import GENERATION, json_object, stop_ids_in

SPEC = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
FILES = (SPEC, SETTINGS, CHAT_TEMPLATE, GENERATION)
SEPARATOR = "<|endoftext|>"
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
MATCHING = ("single_word", "lstrip", "rstrip", "normalized")  # how an added token is found in a text
MODEL_OPTIONS = (
    "continuing_subword_prefix",
    "end_of_word_suffix",
    "max_input_chars_per_word",
    "byte_fallback",
    "ignore_merges",
)

type Tree = dict[str, Any]  # a JSON object


class Spec:
    """`tree` is the parsed tokenizer.json, `settings` is tokenizer_config.json, and `library` the loaded tokenizer."""

    def __init__(self, name: str, files: dict[str, bytes]) -> None:
        self.name = name
        self.files = files
        self.tree = json_object(files[SPEC], f"the {SPEC} of {name}")
        self.settings = json_object(files.get(SETTINGS, b"{}"), f"the {SETTINGS} of {name}")
        self.stop_ids = stop_ids_in(files.get(GENERATION, b"{}"), f"the {GENERATION} of {name}")
        try:
            self.library = library_of(files[SPEC])
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"the {SPEC} of {name} cannot be read: {error}") from None
        self.ids: dict[str, int] = self.library.get_vocab()
        self.kind = type(self.library.model).__name__  # older files do not name their kind of model

    @cached_property
    def tokens(self) -> dict[int, str]:
        """The tokens by id, as the file spells them. The library's `id_to_token` gives Llama 2's `</s>` as `▁</s>`."""
        return {number: token for token, number in self.ids.items()}

    @property
    def added(self) -> list[Tree]:
        return self.tree.get("added_tokens") or []

    def declared(self, key: str) -> list[str]:
        """Return the tokens that a key of tokenizer_config.json names, leaving out any that the tokenizer lacks."""
        value = self.settings.get(key)
        named = value if isinstance(value, list) else [value]
        contents = (token.get("content") if isinstance(token, dict) else token for token in named)
        return [content for content in contents if isinstance(content, str) and content in self.ids]

    def eos_id(self) -> int | None:
        # Chat models give the end of a turn as their EOS, but were pretrained with the separator.
        named = [self.ids[token] for token in (SEPARATOR, *self.declared("eos_token")) if token in self.ids]
        _, closing = self.template_ids()
        return next((number for number in (*named, *self.stop_ids, *closing) if number in self.tokens), None)

    def bos_id(self) -> int | None:
        """Return the token that is put before each text. Many tokenizers declare a `bos_token` and never add it."""
        opening, _ = self.template_ids()
        if not opening and self.settings.get("add_bos_token"):
            opening = [self.ids[token] for token in self.declared("bos_token")]
        return opening[0] if opening else None

    def template_ids(self) -> tuple[list[int], list[int]]:
        """Return the ids that the post-processor puts before a text, and after it."""
        probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"text": 0}, "text"))
        if self.library.post_processor is not None:
            probe.post_processor = self.library.post_processor
        encoding = probe.encode("text")
        place = encoding.special_tokens_mask.index(0)
        return encoding.ids[:place], encoding.ids[place + 1 :]

    def specials(self, eos_id: int, bos_id: int | None) -> set[str]:
        """Return the tokens that stand for no text."""
        model = self.tree["model"]
        marked = {token["content"] for token in self.added if token["special"]}
        for key in self.settings:
            if key.endswith("_token") or key in TOKEN_LISTS:
                marked.update(self.declared(key))
        # Some tokenizers pad with a character such as `!`, or mark the bytes that they fall back on. Those are text.
        specials = {token for token in marked if len(token) > 1 and not BYTE_TOKEN.fullmatch(token)}
        numbers = (eos_id, bos_id, model.get("unk_id"), self.ids.get(model.get("unk_token")))
        return specials | {self.tokens[number] for number in numbers if number is not None}

    def strict_tree(self, specials: Collection[str]) -> Tree:
        """Make a tokenizer.json that draws no random numbers, drops no character, and cannot spell a special token.

        A vocabulary may hold `</s>` as an ordinary piece, so each special token is renamed with a Unicode noncharacter.
        """
        hidden = {token: f"\ufdd0{self.ids[token]}\ufdd0" for token in specials}
        model = self.tree["model"] | {"type": self.kind}
        if self.kind == "Unigram":
            model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
        else:
            # Without an unknown token, BPE drops what it cannot spell. One that is not in the vocabulary is an error.
            in_vocabulary = [hidden[token] for token in specials if token in model["vocab"]]
            model["unk_token"] = min(in_vocabulary, default="\ufdd0")
            model["vocab"] = {hidden.get(piece, piece): number for piece, number in model["vocab"].items()}
        if self.kind == "BPE":
            model["dropout"] = None
            model["merges"] = _as_lines(self._merges(specials))
        added = [
            token | {"content": hidden[token["content"]], "special": True} if token["content"] in hidden else token
            for token in self.added
        ]
        return self.tree | {"model": model, "added_tokens": added, "post_processor": None}

    @cached_property
    def _ranked_merges(self) -> list[tuple[str, ...]]:
        written = self.tree["model"]["merges"]
        if written and isinstance(written[0], str):
            written = (merge.split(" ") for merge in written if not merge.startswith("#version"))
        pairs = list(map(tuple, written))
        last_first = dict.fromkeys(reversed(pairs))  # a merge that is listed twice has its last rank
        return list(reversed(last_first))

    def _merges(self, specials: Collection[str]) -> list[tuple[str, ...]]:
        """Return the merges in order, without those that make or use a special token."""
        prefix = len(self.tree["model"].get("continuing_subword_prefix") or "")
        return [
            pair
            for pair in self._ranked_merges
            if pair[0] not in specials and pair[1] not in specials and pair[0] + pair[1][prefix:] not in specials
        ]

    def identity(self, specials: Collection[str]) -> str:
        """Hash everything that decides a text's ids, and nothing else. Special tokens have no part in it."""
        model = self.tree["model"]
        pieces = sorted(item for item in self.ids.items() if item[0] not in specials)
        matched = []
        for token in self.added:
            if not token["special"] and token["content"] not in specials:
                flags = [bool(token.get(flag)) for flag in MATCHING]
                matched.append([token["content"], *flags])
        ranks: list[Any] = []
        if self.kind == "BPE":
            ranks = self._merges(specials)
        if self.kind == "Unigram":  # loading and saving can change a score's last digit
            scores = [score for piece, score in model["vocab"] if piece not in specials]
            ranks = np.array(scores, np.float32).tolist()
        return _digest([self.rules(), pieces, sorted(matched), ranks])

    def rules(self) -> Tree:
        """Describe how a text is normalised and split, in one form however the file wrote it."""
        model = self.tree["model"]
        return {
            "model": self.kind,
            "options": {key: model[key] for key in MODEL_OPTIONS if model.get(key)},
            "normalizer": _steps_of(self.library.normalizer),
            "pre_tokenizer": _steps_of(self.library.pre_tokenizer),
        }

    def fingerprint(self) -> str:
        """Hash the file as it was saved. This must never change, since checkpoints recognise their data by it."""
        written = self.tree["model"].get("merges", [])
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in written]
        return _digest([self.ids, merges, self.tree.get("normalizer"), self.tree.get("pre_tokenizer")])


def library_of(spec: bytes) -> tokenizers.Tokenizer:
    library = tokenizers.Tokenizer.from_str(spec.decode("utf-8-sig"))
    library.no_truncation()
    library.no_padding()
    library.encode_special_tokens = True
    if isinstance(library.model, tokenizers.models.BPE):
        library.model.dropout = None
    return library


def _as_lines(merges: list[tuple[str, ...]]) -> list[Any]:
    """Write merges in their older form where possible. Given pairs, the library encodes a quarter slower."""
    lines = [" ".join(pair) for pair in merges]
    is_ambiguous = any(line.count(" ") != 1 or line.startswith("#version") for line in lines)
    return merges if is_ambiguous else lines


def _steps_of(part: Any) -> list[Tree]:
    """List the steps of a normalizer or a pre-tokenizer in the library's own form, with every default filled in."""
    return [] if part is None else list(_flattened(json.loads(part.__getstate__())))


def _flattened(step: Tree) -> Iterator[Tree]:
    if step["type"] == "Sequence":
        for inner in step.get("normalizers") or step.get("pretokenizers") or []:
            yield from _flattened(inner)
        return
    if step["type"] == "BertNormalizer" and step["strip_accents"] is None:
        step = step | {"strip_accents": step["lowercase"]}
    # Options that are off are left out, so that one which a later library adds changes no identity.
    yield {key: value for key, value in step.items() if value and key != "trim_offsets"}


def _digest(content: list[Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def bytes_spec() -> bytes:
    """Make a tokenizer.json in which each byte is its own id, and the EOS is 256."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    # In this alphabet a printable byte stands for itself, and the others take the letters above 255 in order.
    letters = sorted(byte_level.alphabet())
    stand_ins = (letter for letter in letters if ord(letter) > 255)
    vocabulary = {chr(byte) if chr(byte) in letters else next(stand_ins): byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary | {SEPARATOR: 256}, []))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([SEPARATOR])
    return tokenizer.to_str().encode()
