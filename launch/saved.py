"""Open a model wherever it was saved: a run, a checkpoint, an export, or a trained model's folder or hub name."""

import codecs
import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import tokenizers
from safetensors.torch import load
from torch import Tensor

from longcarry.configs.errors import UserError
from longcarry.configs.load import load_conversion
from longcarry.configs.pretrained import Pretrained, file_of, read_pretrained
from longcarry.configs.schema import ModelConfig
from longcarry.data.manifest import TokenizerRecord
from longcarry.data.tokenizer import BYTES, SEPARATOR, SETTINGS, SPEC, Tokenizer, load_tokenizer
from longcarry.launch.trainer.checkpoint_format import RECORD, Checkpoint, by_step, read_checkpoint, verify, weight_file
from longcarry.model.block import Execution
from longcarry.model.decoder import Decoder
from longcarry.model.hub.vocabulary import Vocabulary, bytes_as_json
from longcarry.model.weights import WeightOf, assemble, first_weights


class Saved(NamedTuple):
    """A model whose weights are yet to be read."""

    model: ModelConfig
    weight_of: WeightOf
    tokenizer: TokenizerRecord | None  # named by where its files are now; None for a folder that has none
    checkpoint: Checkpoint | None


def open_model(path: str, execution: Execution | None = None) -> tuple[Decoder, TokenizerRecord | None]:
    """In fp32, on the CPU. Of a run, the newest checkpoint."""
    saved = find_model(path)
    return assemble(saved.model, saved.weight_of, execution), saved.tokenizer


def find_model(path: str) -> Saved:
    folder = Path(path).expanduser().absolute()
    if (folder / "checkpoints").is_dir() and not (folder / "config.json").exists():
        if not (steps := by_step(folder / "checkpoints")):
            raise UserError(f"the run in {path} has no checkpoint yet")
        folder = steps[max(steps)]
    elif not ((folder / RECORD).exists() or (folder / "weights").is_dir()):
        model = load_conversion(path).model
        return Saved(model, first_weights(model, seed=0), tokenizer_of(read_pretrained(path)), None)
    checkpoint = read_checkpoint(folder)
    tokenizer, kept = checkpoint.record.tokenizer, folder.resolve().parent.parent / "tokenizer"
    if folder.resolve().parent.name == "checkpoints" and kept.is_dir():
        tokenizer = tokenizer.model_copy(update={"name": str(kept)})
    return Saved(checkpoint.record.model, partial(_checkpoint_weight, checkpoint), tokenizer, checkpoint)


def _checkpoint_weight(checkpoint: Checkpoint, name: str, shape: Sequence[int]) -> Tensor:
    verify(checkpoint, weight_file(name))
    return load((checkpoint.path / weight_file(name)).read_bytes())["weight"].view(*shape)


def tokenizer_of(source: Pretrained) -> TokenizerRecord | None:
    if recorded := (source.fields.get("longcarry") or {}).get("tokenizer"):
        is_built_in = recorded["fingerprint"] == BYTES.fingerprint
        return TokenizerRecord(**recorded, name=BYTES.name if is_built_in else _place(source))
    if not file_of(source.name, SPEC):
        return None
    return TokenizerRecord.model_validate(load_tokenizer(_place(source)), from_attributes=True)


def check_source(model: ModelConfig, used: TokenizerRecord) -> None:
    """Fetch the weights that a run starts from, if any. Refuse them if they are faulty or know other ids."""
    if model.init_from:
        own = tokenizer_of(read_pretrained(model.init_from))
        if own and own.fingerprint != used.fingerprint:
            raise UserError(
                f"data.train was made with the tokenizer {used.name}, which is not that of {model.init_from}; "
                f"shard again with --tokenizer {own.name}"
            )
        first_weights(model, seed=0)


def _place(source: Pretrained) -> str:
    folder = Path(source.name).expanduser()
    return str(folder.absolute()) if folder.is_dir() else source.name


def load_recorded(model: ModelConfig, record: TokenizerRecord | None, name: str | None = None) -> Tokenizer:
    """The model's tokenizer, from `name` if that is given. Another tokenizer is refused."""
    if not (name := name or (record.name if record else None)):
        raise UserError("the model has no tokenizer.json; give one with --tokenizer")
    try:
        tokenizer = load_tokenizer(name, _token(name, record.eos_id) if record else None)
    except UserError as error:
        raise UserError(f"{error}\n--tokenizer says where else the model's tokenizer is") from None
    if record and not record.gives_the_ids_of(TokenizerRecord.model_validate(tokenizer._asdict())):
        raise UserError(f"{name} is not the tokenizer that the model was trained with; name that with --tokenizer")
    if tokenizer.vocab_size > model.vocab_size:
        raise UserError(f"{name} has {tokenizer.vocab_size:,} tokens, and the model only {model.vocab_size:,}")
    return tokenizer


def _token(name: str, number: int) -> str | None:
    """Shards may have been closed with an EOS that the tokenizer does not declare."""
    if name == BYTES.name or not (path := file_of(name, SPEC)):
        return None
    with suppress(Exception):  # the library raises nothing narrower, and `load_tokenizer` reports the damage
        return tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig")).id_to_token(number)
    return None


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    files = tokenizer.files or {SPEC: bytes_as_json(SEPARATOR)}
    spec, settings = files[SPEC].removeprefix(codecs.BOM_UTF8), json.loads(files.get(SETTINGS, b"{}"))
    return Vocabulary(spec, settings, tokenizer.fingerprint, tokenizer.vocab_size, tokenizer.eos_id)
