"""Check that the shards and the model use the same tokenizer."""

import shlex
from contextlib import suppress
from pathlib import Path

from longcarry.configs.data import Source, is_url
from longcarry.configs.errors import UserError
from longcarry.configs.pretrained import place_of
from longcarry.configs.schema import Config, ModelConfig
from longcarry.data.prepare.recall import Recall
from longcarry.data.shards.corpus import Corpus
from longcarry.data.shards.external import ExternalCorpus
from longcarry.data.tokenizer import SPEC, NoSuchToken, TokenizerRecord, load_like, load_tokenizer
from longcarry.launch.checkpoint import remote
from longcarry.launch.checkpoint.format import Checkpoint, Damaged, by_step, read_checkpoint
from longcarry.launch.model_tokenizer import tokenizer_of, tokenizer_of_checkpoint


def check_stated_tokenizer(source: Source, corpus: Corpus) -> None:
    used = corpus.manifest.tokenizer
    if source.tokenizer and not is_tokenizer(source.tokenizer, used):
        raise UserError(f"{corpus.folder} was made with the tokenizer {used.name}, not {source.tokenizer}")


def is_tokenizer(name: str, used: TokenizerRecord) -> bool:
    """Whether `name` is the tokenizer `used`. An equal hub name is trusted, because compute nodes are often offline."""
    if name == used.name and not Path(place_of(name)).is_dir():
        return True
    return load_like(name, used) is not None


def check_encodable(corpus: Corpus) -> None:
    """Refuse text that the tokenizer cannot encode. A run under way skips this, as it must keep the data it has."""
    if isinstance(corpus, ExternalCorpus) and corpus.unencodable:
        raise UserError(f"{corpus.unencodable}\n`longcarry shard --skip-bad` makes shards without such documents")


def check_tokenizer(config: Config, train: Corpus, *others: Corpus) -> None:
    """Check that the config, the model and all the corpora agree on the tokenizer."""
    model = config.model
    named = config.data.tokenizer
    used = train.manifest.tokenizer
    made = f"the shards in {train.folder} were made with the tokenizer"
    if named and not is_tokenizer(named, used):
        raise UserError(f"data.tokenizer is {named}, but {made} {used.name}; shard again, or set data.tokenizer=null")
    if used.vocab_size > model.vocab_size:
        raise UserError(
            f"model.vocab_size={model.vocab_size} is too small: {made} {used.name}; "
            f"use {used.vocab_size} or more, or model.vocab_size=null to take the size from the shards"
        )
    if model.eos_token_id not in (None, used.eos_id):
        raise UserError(
            f"model.eos_token_id is {model.eos_token_id}, but {made} {used}; "
            f"shard again, or set model.eos_token_id={used.eos_id}"
        )
    for corpus in others:
        other = corpus.manifest.tokenizer
        if not other.gives_the_ids_of(used):
            advice = "" if isinstance(train, ExternalCorpus) else f", as --tokenizer {train.folder} does"
            raise UserError(
                f"{corpus.folder} was made with the tokenizer {other}, but {made} {used}; shard both alike{advice}"
            )
    if config.eval.prompts or config.eval.recall:  # fail now, and not at the first evaluation
        tokenizer = train.load_tokenizer()
        tokenizer.encode(list(config.eval.prompts), "eval.prompts")
        if config.eval.recall:
            Recall(tokenizer)


def check_pretrained_tokenizer(init_from: str, used: TokenizerRecord) -> None:
    """Check the shards against the model that a run starts from.

    The shards may choose their EOS, since a chat model does not declare the token that separates documents.
    """
    other = (
        f"data.train was made with the tokenizer {used.name}, which is not that of {init_from}; "
        f"shard again with --tokenizer {shlex.quote(init_from)}"
    )
    try:
        own = tokenizer_of(init_from, used.eos_id)
    except NoSuchToken:
        raise UserError(other) from None
    if own is None:
        raise UserError(
            f"{init_from} has no {SPEC}, so data.train cannot be checked against it; put its tokenizer's files in its "
            "folder, or start from the output of "
            f"`longcarry convert {shlex.quote(init_from)} --tokenizer NAME --out DIR`"
        )
    if not own.splits_text_as(used):
        raise UserError(other)
    if own.bos_id != used.bos_id:
        raise UserError(
            f"{init_from} was trained {_opening(own)}, but data.train was made {_opening(used)}; "
            f"shard again with --tokenizer {shlex.quote(init_from)}"
        )


def _opening(record: TokenizerRecord) -> str:
    return "without a BOS" if record.bos_id is None else f"with the BOS {record.bos_id}"


def check_model_reads(model: ModelConfig, own: TokenizerRecord, corpus: Corpus) -> None:
    """Check the shards against a model that is to be evaluated on them. Here even the EOS must be the model's."""
    used = corpus.manifest.tokenizer
    if not own.gives_the_ids_of(used):
        raise UserError(
            f"{corpus.folder} was made with the tokenizer {used}, which are not the model's: it has {own}; "
            f"shard it again with {_options_for(own)}"
        )
    if used.vocab_size > model.vocab_size:
        raise UserError(f"{used.name} has {used.vocab_size:,} tokens, and the model only {model.vocab_size:,}")


def _options_for(own: TokenizerRecord) -> str:
    """The options of `shard` that give a model's ids."""
    with suppress(UserError):
        found = load_tokenizer(own.name, own.eos_id)
        if found.record.gives_the_ids_of(own):
            eos = f" --eos {shlex.quote(found.spec().tokens[own.eos_id])}" if found.files else ""
            return f"--tokenizer {shlex.quote(own.name)}{eos}"
    return "the shards that the model was trained on, or an export of it, as --tokenizer"


def last_checkpoint(config: Config) -> Checkpoint | None:
    """The run's newest checkpoint whose record can be read. Until it has one, the one that it branches from."""
    for name in filter(None, (config.run_dir, config.checkpoint.url, config.checkpoint.branch_from)):
        if is_url(name):
            with suppress(UserError):  # `find_checkpoint` reports what is wrong with a URL
                if places := remote.checkpoints_at(name):
                    return remote.describe(places[-1], config.run_folder)
            continue
        folder = Path(place_of(name))
        for path in reversed([folder, *by_step(folder / "checkpoints").values()]):
            with suppress(Damaged, NotADirectoryError):
                return read_checkpoint(path)
    return None


def follow_model(corpus: Corpus, trained: TokenizerRecord) -> None:
    """Another tool's shards get no BOS for a model that was trained without one, as all runs of version 1 were."""
    if isinstance(corpus, ExternalCorpus) and trained.bos_id is None:
        corpus.tokenizer = corpus.tokenizer.without_bos()
        corpus.manifest.tokenizer.bos_id = None


def follow_run(corpus: Corpus, checkpoint: Checkpoint) -> None:
    """Let a checkpoint recognise its data even if the tokenizer's file has been saved anew since.

    A corpus's fingerprint covers the bytes of that file, so the corpus takes the fingerprint that the file had then.
    """
    trained = tokenizer_of_checkpoint(checkpoint)
    follow_model(corpus, trained)
    used = corpus.manifest.tokenizer
    if trained.gives_the_ids_of(used):
        as_then = used.model_copy(update={"fingerprint": trained.fingerprint})
        manifest = corpus.manifest.model_copy(update={"tokenizer": as_then})
        known = {source.fingerprint for source in checkpoint.record.stream.sources.values()}
        if manifest.fingerprint in known and corpus.manifest.fingerprint not in known:
            corpus.manifest = manifest
