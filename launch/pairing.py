"""Check that shards and a model have one tokenizer."""

from longcarry.configs.data import Source
from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.data.corpus import Corpus
from longcarry.data.manifest import TokenizerRecord
from longcarry.data.tokenizer import load_tokenizer


def check_stated_tokenizer(source: Source, corpus: Corpus) -> None:
    used = corpus.manifest.tokenizer
    if source.tokenizer and not is_tokenizer(source.tokenizer, used):
        raise UserError(f"{corpus.folder} was made with the tokenizer {used.name}, not {source.tokenizer}")


def is_tokenizer(name: str, used: TokenizerRecord) -> bool:
    """The name is compared first because compute nodes are often offline."""
    return name == used.name or load_tokenizer(name).fingerprint == used.fingerprint


def check_tokenizer(config: Config, train: Corpus, *others: Corpus) -> None:
    model, used, named = config.model, train.manifest.tokenizer, config.data.tokenizer
    made = f"the shards in {train.folder} were made with the tokenizer {used.name}"
    if named and not is_tokenizer(named, used):
        raise UserError(f"data.tokenizer is {named}, but {made}; shard again, or set data.tokenizer=null")
    if used.vocab_size > model.vocab_size:
        raise UserError(f"model.vocab_size={model.vocab_size} is too small: {made}; use {used.vocab_size} or more")
    if model.eos_token_id not in (None, used.eos_id):
        raise UserError(
            f"model.eos_token_id is {model.eos_token_id}, but {made} and EOS {used.eos_id}; "
            f"shard again, or set model.eos_token_id={used.eos_id}"
        )
    for corpus in others:
        if not (other := corpus.manifest.tokenizer).gives_the_ids_of(used):
            raise UserError(
                f"{corpus.folder} was made with the tokenizer {other.name} and EOS {other.eos_id}, "
                f"but {made} and EOS {used.eos_id}; shard both alike"
            )
