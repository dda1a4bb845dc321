"""Open a model wherever it was saved: a run, a checkpoint, an export, or a trained model's folder or hub name."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load
from torch import Tensor

from longcarry.configs.errors import UserError
from longcarry.configs.pretrained import Pretrained, file_of, read_pretrained
from longcarry.configs.schema import ModelConfig
from longcarry.data.manifest import TokenizerRecord
from longcarry.data.tokenizer import BYTES, SPEC, load_tokenizer
from longcarry.launch.trainer.checkpoint_format import RECORD, Checkpoint, by_step, read_checkpoint, verify, weight_file
from longcarry.model.block import Execution
from longcarry.model.decoder import Decoder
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
        source = read_pretrained(path)
        model = source.model.model_copy(update={"init_from": path})
        return Saved(model, first_weights(model, seed=0), tokenizer_of(source), None)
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


def _place(source: Pretrained) -> str:
    folder = Path(source.name).expanduser()
    return str(folder.absolute()) if folder.is_dir() else source.name
