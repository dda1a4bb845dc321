"""A tokenizer's part of an export."""

import json
from pathlib import Path
from typing import Any, NamedTuple

PLAIN = Path(__file__).with_name("tokenization_plain.py")


class Vocabulary(NamedTuple):
    files: dict[str, bytes]  # tokenizer.json, and any chat template
    settings: dict[str, Any]  # tokenizer_config.json
    record: dict[str, Any]  # for config.json

    def exported(self, stock: bool) -> dict[str, bytes]:
        files = dict(self.files)
        settings = dict(self.settings)
        if stock and not str(settings["tokenizer_class"]).startswith("Qwen2Tokenizer"):
            # Only this key keeps Qwen2's class away. The code is not run unless trust_remote_code asks for it.
            settings["auto_map"] = {"AutoTokenizer": [None, f"{PLAIN.stem}.PlainTokenizer"]}
            files[PLAIN.name] = PLAIN.read_bytes()
        return files | {"tokenizer_config.json": f"{json.dumps(settings, indent=2)}\n".encode()}
