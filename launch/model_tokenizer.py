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


def tokenizer_of(model_name: str, eos_id: int | None = None) -> TokenizerRecord | None:
    """The tokenizer of an export or a pretrained model, named by where it is now. None if the model has none."""
    record = record_beside(model_name)
    if record and eos_id in (None, record.eos_id):
        return _identified(record)
    if record or file_of(model_name, SPEC):
        return load_tokenizer(model_name, eos_id).record
    return None


def tokenizer_of_checkpoint(checkpoint: Checkpoint) -> TokenizerRecord:
    """The checkpoint's tokenizer. If its run has kept a copy, the record names that copy."""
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
    size = record.vocab_size if record else tokenizer.vocab_size
    if size > model.vocab_size:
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
    """The tokenizer to copy into the run folder.

    The one that came with the weights is preferred to the shards', as the chat template and stop ids belong to those.
    """
    origin = _kept_beside(checkpoint) if checkpoint else model.init_from
    if origin and used.files:
        with suppress(UserError):  # the shards' own files replace a copy that is damaged
            return load_like(origin, used.record) or used
    return used
