"""The tokenizer that a corpus was made with, from the corpus alone."""

import tempfile
from pathlib import Path

import tokenizers

from longcarry.data.corpus import Corpus
from longcarry.data.tokenizer import BYTES, SPEC, Tokenizer, load_tokenizer


def tokenizer_of(corpus: Corpus) -> Tokenizer:
    record, files = corpus.manifest.tokenizer, corpus.tokenizer_files()
    if not files:
        return BYTES._replace(**record.model_dump(include=set(Tokenizer._fields)))
    eos = tokenizers.Tokenizer.from_str(files[SPEC].decode("utf-8-sig")).id_to_token(record.eos_id)
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        return load_tokenizer(folder, eos)._replace(name=record.name)
