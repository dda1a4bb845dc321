"""Open a run's shards, and check that they suit the model."""

import shutil
from pathlib import Path

from longcarry.configs.errors import UserError
from longcarry.configs.schema import BUILT_IN_CORPUS, Config
from longcarry.data.corpus import Corpus
from longcarry.data.documents import read_documents, standard_library
from longcarry.data.manifest import MANIFEST
from longcarry.data.tokenizer import BYTES, load_tokenizer
from longcarry.data.writer import tokenise, write_shards


def open_corpora(config: Config, run_dir: Path) -> tuple[Corpus, Corpus | None]:
    """The training corpus, and the held-out one if there is one."""
    data = config.data
    folders = {"train": data.train, "validation": data.validation}
    if data.train == BUILT_IN_CORPUS:
        made = run_dir / BUILT_IN_CORPUS
        _shard_standard_library(made, data.tokenizer or BYTES.name)
        folders = {"train": f"{made}/train", "validation": data.validation or f"{made}/validation"}
    corpora = {}
    for key, folder in folders.items():
        try:
            if folder:
                corpora[key] = Corpus(Path(folder).expanduser().absolute(), data.lanes)
        except UserError as error:
            raise UserError(f"data.{key}: {error}") from None
    train, validation = corpora["train"], corpora.get("validation")
    _check_tokenizer(config, train, validation)
    for corpus in corpora.values():
        corpus.check_sizes()
    return train, validation


def _shard_standard_library(folder: Path, tokenizer_name: str) -> None:
    if all((folder / split / MANIFEST).exists() for split in ("train", "validation")):
        return
    tokenizer = load_tokenizer(tokenizer_name)
    for split, files in standard_library().items():
        shutil.rmtree(folder / split, ignore_errors=True)
        texts = (text for file in files for text in read_documents(file))
        write_shards(tokenise(texts, tokenizer), folder / split, tokenizer)


def _check_tokenizer(config: Config, train: Corpus, validation: Corpus | None) -> None:
    model, used, named = config.model, train.manifest.tokenizer, config.data.tokenizer
    made = f"the shards in {train.folder} were made with the tokenizer {used.name}"
    # The name is compared first because compute nodes are often offline.
    if named and named != used.name and load_tokenizer(named).fingerprint != used.fingerprint:
        raise UserError(f"data.tokenizer is {named}, but {made}; shard again, or set data.tokenizer=null")
    if used.vocab_size > model.vocab_size:
        raise UserError(f"model.vocab_size={model.vocab_size} is too small: {made}; use {used.vocab_size} or more")
    if model.eos_token_id not in (None, used.eos_id):
        raise UserError(
            f"model.eos_token_id is {model.eos_token_id}, but {made} and EOS {used.eos_id}; "
            f"shard again, or set model.eos_token_id={used.eos_id}"
        )
    if validation:
        other = validation.manifest.tokenizer
        if not other.gives_the_ids_of(used):
            raise UserError(
                f"data.validation was made with the tokenizer {other.name} and EOS {other.eos_id}, "
                f"but {made} and EOS {used.eos_id}; shard both alike"
            )
