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
from longcarry.data.manifest import MANIFEST
from longcarry.data.mixture import Mixture, Part
from longcarry.data.sources import open_source
from longcarry.data.tokenizer import BYTES, load_tokenizer
from longcarry.data.writer import tokenise, write_shards
from longcarry.launch.pairing import (
    check_spelling,
    check_stated_tokenizer,
    check_tokenizer,
    follow_run,
    last_checkpoint,
)


def open_corpora(config: Config, run_dir: Path, prepare: bool = True) -> tuple[Mixture, dict[str, Corpus]]:
    """What the run trains on, and its held-out sets by name."""
    data, made = config.data, run_dir / BUILT_IN_CORPUS
    checkpoint = last_checkpoint(config)

    def opened(split: str, source: Source) -> Corpus:
        if source.path == BUILT_IN_CORPUS:
            _shard_standard_library(made, data.tokenizer or BYTES.name)
            source = Source(path=str(made / split))
        try:
            corpus = open_source(source, data.lanes, data.tokenizer, prepare)
            check_stated_tokenizer(source, corpus)
            if checkpoint:
                follow_run(corpus, checkpoint)
            else:
                check_spelling(corpus)
            return corpus
        except UserError as error:
            raise UserError(f"data.{split}: {error}") from None

    total = math.fsum(source.weight for source in data.train.values())  # exact, so the same in any order
    parts = [Part(name, opened("train", one), one.weight / total) for name, one in sorted(data.train.items())]
    held_out = {name: opened("validation", source) for name, source in data.held_out.items()}
    check_tokenizer(config, *(part.corpus for part in parts), *held_out.values())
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
