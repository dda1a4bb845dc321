"""Open a run's shards, and check that they suit the model."""

import math
import shutil
from pathlib import Path

from longcarry.configs.data import BUILT_IN_CORPUS, DataConfig, Source
from longcarry.configs.errors import UserError
from longcarry.configs.schema import Config
from longcarry.data.loader.mixture import Mixture, Part
from longcarry.data.prepare.documents import read_documents, standard_library
from longcarry.data.prepare.sharding import VALIDATION
from longcarry.data.shards.corpus import Corpus
from longcarry.data.shards.manifest import MANIFEST, Manifest, Shard
from longcarry.data.shards.sources import full_path, may_be_folder, open_source
from longcarry.data.shards.writer import tokenise, write_shards
from longcarry.data.tokenizer import BYTES, load_tokenizer
from longcarry.launch.pairing import (
    check_encodable,
    check_stated_tokenizer,
    check_tokenizer,
    follow_run,
    last_checkpoint,
)

VOCABULARY_MULTIPLE = 64  # the head's products are slow on a GPU at other sizes


def open_corpora(config: Config, run_dir: Path, prepare: bool = True) -> tuple[Mixture, dict[str, Corpus]]:
    """Returns the mixture that the run trains on, and its held-out sets by name."""
    data = with_held_out(config).data
    # A run keeps the built-in corpus that it began with, even if it resumes under another Python.
    kept = config.run_folder / BUILT_IN_CORPUS
    made = kept if _is_sharded(kept) else run_dir / BUILT_IN_CORPUS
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
                check_encodable(corpus)
            return corpus
        except UserError as error:
            raise UserError(f"data.{split}: {error}") from None

    total = math.fsum(source.weight for source in data.train.values())  # exact, so the same in any order
    parts = [Part(name, opened("train", source), source.weight / total) for name, source in sorted(data.train.items())]
    held_out = {name: opened("validation", source) for name, source in data.held_out.items()}
    check_tokenizer(config, *(part.corpus for part in parts), *held_out.values())
    _check_held_out(parts, held_out)
    return Mixture(tuple(parts)), held_out


def with_held_out(config: Config) -> Config:
    """Where `data.validation` is not given, it is what `longcarry shard --held-out` kept from each source."""
    if config.data.validation:
        return config
    sets = dict(config.data.held_out)
    for name, source in config.data.train.items():
        folder = _own_folder(source)
        if folder and Manifest.find(f"{folder}/{VALIDATION}"):
            sets[name] = Source(path=f"{folder}/{VALIDATION}")
    data = config.data.model_copy(update={"validation": sets or None})
    return config.model_copy(update={"data": data})


def vocab_size_for(data: DataConfig) -> int:
    """The tokenizer's size, rounded up. Every rank calls this, so it avoids opening other tools' tars where it can."""
    source = data.train[min(data.train)]
    stated = source.tokenizer or data.tokenizer
    if source.path == BUILT_IN_CORPUS:
        size = load_tokenizer(stated or BYTES.name).vocab_size
    elif stated and not _own_folder(source):
        size = load_tokenizer(stated, source.eos).vocab_size
    else:
        size = open_source(source, 1, stated, prepare=False).manifest.tokenizer.vocab_size
    return math.ceil(size / VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE


def _own_folder(source: Source) -> str | None:
    """The source's path, if that is one folder of longcarry's shards."""
    if len(source.paths) > 1 or source.path == BUILT_IN_CORPUS:
        return None
    folder = full_path(source.paths[0])
    return folder if may_be_folder(folder) and Manifest.find(folder) else None


def _check_held_out(parts: list[Part], held_out: dict[str, Corpus]) -> None:
    """Refuse a held-out set that is trained on. Shards are compared by checksum, so copies and links are found too."""
    for part in parts:
        trained_on = {_identity(shard) for shard in part.corpus.manifest.shards}
        for name, corpus in held_out.items():
            shared = [shard for shard in corpus.manifest.shards if _identity(shard) in trained_on]
            if not shared:
                continue
            if len(shared) == len(trained_on):
                advice = "leave it out, or make a held-out set with `longcarry shard --held-out 0.001`"
            else:
                advice = "name the tars to train on with a glob, as in 'FOLDER/*.tar', or move the others away"
            raise UserError(
                f"data.validation.{name} is not held out: data.train.{part.name} trains on the documents of "
                f"{corpus.name_of(shared[0])}; {advice}"
            )


def _identity(shard: Shard) -> tuple[int, int, int]:
    return shard.documents, shard.tokens, shard.index_crc32


def _is_sharded(folder: Path) -> bool:
    return all((folder / split / MANIFEST).exists() for split in ("train", "validation"))


def _shard_standard_library(folder: Path, tokenizer_name: str) -> None:
    if _is_sharded(folder):
        return
    tokenizer = load_tokenizer(tokenizer_name)
    for split, files in standard_library().items():
        shutil.rmtree(folder / split, ignore_errors=True)
        texts = (text for file in files for text in read_documents(file))
        write_shards(tokenise(texts, tokenizer), folder / split, tokenizer)
