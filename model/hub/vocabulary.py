"""A tokenizer's files, and the form that they take in an export."""

from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

PLAIN = Path(__file__).with_name("tokenization_plain.py")


class Vocabulary(NamedTuple):
    spec: bytes  # tokenizer.json
    settings: dict[str, Any]  # tokenizer_config.json
    fingerprint: str
    vocab_size: int
    eos_id: int
    as_declared: bool = False  # transformers is to treat it as it treats the original, and not as the shards did

    def tokenizer(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self.spec.decode())

    def identity(self) -> dict[str, Any]:
        return {"fingerprint": self.fingerprint, "vocab_size": self.vocab_size, "eos_id": self.eos_id}

    def stop_ids(self) -> list[int]:
        """The document separator, then a chat model's end of a turn."""
        declared = self.settings.get("eos_token") or ""
        turn = self.tokenizer().token_to_id(declared["content"] if isinstance(declared, dict) else declared)
        return [self.eos_id] if turn in (None, self.eos_id) else [self.eos_id, turn]

    def exported(self, stock: bool) -> tuple[dict[str, Any], list[Path]]:
        """tokenizer_config.json, and the code that it names."""
        eos = self.tokenizer().id_to_token(self.eos_id)
        declared = {key: value for key, value in self.settings.items() if key != "auto_map"}
        is_qwen2s = str(declared.get("tokenizer_class")).startswith("Qwen2Tokenizer")
        # A model's own class rebuilds a part of tokenizer.json: GPT-2's drops SmolLM2's splitting of digits.
        exact = {"eos_token": eos} | ({} if is_qwen2s else {"tokenizer_class": "PreTrainedTokenizerFast"})
        settings = exact | declared if self.as_declared else declared | exact
        settings |= {
            "pad_token": declared.get("pad_token") or eos,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        if is_qwen2s or not stock:
            return settings, []
        # Only this key keeps Qwen2's class away. The code is not run unless trust_remote_code asks for it.
        return settings | {"auto_map": {"AutoTokenizer": [None, f"{PLAIN.stem}.PlainTokenizer"]}}, [PLAIN]


def bytes_as_json(eos: str) -> bytes:
    """A tokenizer.json in which each byte is its own id, and the EOS is 256."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())  # a printable byte is itself; the others follow in order
    stand_ins = (letter for letter in letters if ord(letter) > 255)
    vocabulary = {chr(byte) if chr(byte) in letters else next(stand_ins): byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary | {eos: 256}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([eos])
    return tokenizer.to_str().encode()
