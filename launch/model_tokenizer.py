"""Find the tokenizer that goes with a model's weights."""

from contextlib import suppress

from longcarry.configs.errors import UserError
from longcarry.configs.pretrained import file_of
from longcarry.configs.schema import ModelConfig
from longcarry.data.tokenizer import (
    BYTES,
    SPEC,
    Tokenizer,
    TokenizerRecord,
    load_like,
    load_tokenizer,
    read_files,
    record_beside,
)
from longcarry.launch.checkpoint.format import Checkpoint


def tokenizer_of(source: str, eos_id: int | None = None) -> TokenizerRecord | None:
    """That of an export or a trained model, named by where it is now. None if it has none."""
    record = record_beside(source)
    if record and eos_id in (None, record.eos_id):
        return _identified(record)
    return load_tokenizer(source, eos_id).record if record or file_of(source, SPEC) else None


def tokenizer_of_checkpoint(checkpoint: Checkpoint) -> TokenizerRecord:
    """Named by the run's copy, if there is one."""
    record = checkpoint.record.tokenizer
    if record.fingerprint == BYTES.fingerprint:
        return record.with_identity({})
    if kept := _kept_beside(checkpoint):
        return _identified(record.model_copy(update={"name": kept}))
    return record


def _kept_beside(checkpoint: Checkpoint) -> str | None:
    folder = checkpoint.path.resolve().parent
    kept = folder.parent / "tokenizer"
    return str(kept) if folder.name == "checkpoints" and (kept / SPEC).is_file() else None


def _identified(record: TokenizerRecord) -> TokenizerRecord:
    if record.identity is None:
        with suppress(UserError):  # whatever needs the files reports their damage
            return record.with_identity({} if record.name == BYTES.name else read_files(record.name))
    return record


def load_recorded(model: ModelConfig, record: TokenizerRecord | None, name: str | None = None) -> Tokenizer:
    """The model's tokenizer, from `name` if that is given. Another tokenizer is refused."""
    if record:
        tokenizer = _load_checked(name or record.name, record)
    elif name:
        tokenizer = load_tokenizer(name, model.eos_token_id)
    else:
        raise UserError(f"the model has no {SPEC}; name its tokenizer with --tokenizer")
    if (size := (record or tokenizer).vocab_size) > model.vocab_size:
        raise UserError(f"{tokenizer.name} has {size:,} tokens, and the model only {model.vocab_size:,}")
    # A copy may have gained a special token, such as one for padding, that the model has no row for.
    return tokenizer._replace(vocab_size=min(tokenizer.vocab_size, model.vocab_size))


def _load_checked(name: str, record: TokenizerRecord) -> Tokenizer:
    try:
        tokenizer = load_like(name, record)
    except UserError as error:
        raise UserError(f"{error}\n--tokenizer says where else the model's tokenizer is") from None
    if tokenizer is None:
        raise UserError(f"{name} is not the tokenizer that the model was trained with; name that with --tokenizer")
    return tokenizer


def tokenizer_to_keep(model: ModelConfig, used: Tokenizer, checkpoint: Checkpoint | None) -> Tokenizer:
    """For the run's copy. The chat template and the stop ids go with the weights, and not with the shards."""
    origin = _kept_beside(checkpoint) if checkpoint else model.init_from
    if origin and used.files:
        with suppress(UserError):  # the shards' own files replace a copy that is damaged
            return load_like(origin, used.record) or used
    return used
