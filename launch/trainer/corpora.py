"""Open a run's shards, and check that they suit the model."""

import math
import shutil
from pathlib import Path

from longcarry.configs.data import BUILT_IN_CORPUS, Source
from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.data.corpus import Corpus
from longcarry.data.documents import read_documents, standard_library
from longcarry.data.listing import real_path
from longcarry.data.manifest import MANIFEST, TokenizerRecord
from longcarry.data.mixture import Mixture, Part
from longcarry.data.sources import open_source
from longcarry.data.tokenizer import BYTES, load_tokenizer
from longcarry.data.writer import tokenise, write_shards


def open_corpora(config: Config, run_dir: Path, prepare: bool = True) -> tuple[Mixture, dict[str, Corpus]]:
    """What the run trains on, and its held-out sets by name."""
    data, made = config.data, run_dir / BUILT_IN_CORPUS

    def opened(split: str, source: Source) -> Corpus:
        if source.path == BUILT_IN_CORPUS:
            _shard_standard_library(made, data.tokenizer or BYTES.name)
            source = Source(path=str(made / split))
        try:
            corpus = open_source(source, data.lanes, data.tokenizer, prepare)
            if source.tokenizer and not _is_tokenizer(source.tokenizer, used := corpus.manifest.tokenizer):
                raise UserError(f"{corpus.folder} was made with the tokenizer {used.name}, not {source.tokenizer}")
            return corpus
        except UserError as error:
            raise UserError(f"data.{split}: {error}") from None

    total = math.fsum(source.weight for source in data.train.values())  # exact, so the same in any order
    parts = [Part(name, opened("train", one), one.weight / total) for name, one in sorted(data.train.items())]
    held_out = {name: opened("validation", source) for name, source in data.held_out.items()}
    _check_tokenizer(config, *(part.corpus for part in parts), *held_out.values())
    _check_held_out(parts, held_out)
    return Mixture(tuple(parts)), held_out


def _check_held_out(parts: list[Part], held_out: dict[str, Corpus]) -> None:
    """A source may be evaluated on as a whole, but one that takes in held-out tars beside others is a mistake."""
    held = {name: set(map(real_path, corpus.tars())) for name, corpus in held_out.items()}
    for part in parts if held else []:
        tars = set(map(real_path, part.corpus.tars()))
        for name, its_tars in held.items():
            if (both := tars & its_tars) and both != tars:
                raise UserError(
                    f"data.train.{part.name} takes in tars of data.validation.{name}, such as {min(both)}; "
                    "name the tars to train on with a glob or braces, as in 'FOLDER/*.tar', or move the others away"
                )


def _shard_standard_library(folder: Path, tokenizer_name: str) -> None:
    if all((folder / split / MANIFEST).exists() for split in ("train", "validation")):
        return
    tokenizer = load_tokenizer(tokenizer_name)
    for split, files in standard_library().items():
        shutil.rmtree(folder / split, ignore_errors=True)
        texts = (text for file in files for text in read_documents(file))
        write_shards(tokenise(texts, tokenizer), folder / split, tokenizer)


def _is_tokenizer(name: str, used: TokenizerRecord) -> bool:
    """The name is compared first because compute nodes are often offline."""
    return name == used.name or load_tokenizer(name).fingerprint == used.fingerprint


def _check_tokenizer(config: Config, train: Corpus, *others: Corpus) -> None:
    model, used, named = config.model, train.manifest.tokenizer, config.data.tokenizer
    made = f"the shards in {train.folder} were made with the tokenizer {used.name}"
    if named and not _is_tokenizer(named, used):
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
