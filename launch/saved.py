"""Open a model wherever it was saved: a run, a checkpoint, an export, or a trained model's folder or hub name."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from safetensors.torch import load
from torch import Tensor

from longcarry.configs.data import is_url
from longcarry.configs.errors import UserError
from longcarry.configs.load import load_conversion
from longcarry.configs.pretrained import place_of
from longcarry.configs.schema import ModelConfig, folder_or_url
from longcarry.data.files.storage import cache_folder, digest
from longcarry.data.tokenizer import Tokenizer, TokenizerRecord
from longcarry.data.tokenizer.exported import exported_settings, exported_spec
from longcarry.data.tokenizer.spec import CHAT_TEMPLATE, SPEC
from longcarry.launch.checkpoint import remote
from longcarry.launch.checkpoint.divergence import require_sound
from longcarry.launch.checkpoint.format import (
    Checkpoint,
    folder_name,
    is_checkpoint,
    newest_checkpoint,
    read_checkpoint,
    verify,
    weight_file,
)
from longcarry.launch.model_tokenizer import tokenizer_of, tokenizer_of_checkpoint
from longcarry.launch.pairing import check_pretrained_tokenizer
from longcarry.model.block import Execution
from longcarry.model.decoder import Decoder
from longcarry.model.hub.vocabulary import Vocabulary
from longcarry.model.weights import WeightOf, assemble, first_weights


class Saved(NamedTuple):
    """A model whose weights are yet to be read."""

    model: ModelConfig
    weight_of: WeightOf
    tokenizer: TokenizerRecord | None  # named by where its files are now; None for a folder that has none
    checkpoint: Checkpoint | None


def open_model(
    path: str, execution: Execution | None = None, trust_code: bool = False
) -> tuple[Decoder, TokenizerRecord | None]:
    """In fp32, on the CPU. Of a run, the newest checkpoint. `trust_code` lets the code of a user's memory in it run."""
    saved = find_model(path, trust_code)
    return assemble(saved.model, saved.weight_of, execution), saved.tokenizer


def find_model(path: str, trust_code: bool = False) -> Saved:
    folder = Path(place_of(path))
    if is_url(path):
        checkpoint = _cached_checkpoint(path)
    elif (folder / "checkpoints").is_dir() and not (folder / "config.json").exists():
        checkpoint = _checkpoint_of_run(folder)
    elif is_checkpoint(folder):
        checkpoint = read_checkpoint(folder)
    else:
        model = load_conversion(path, trust_code=trust_code).model
        return Saved(model, first_weights(model, seed=0), tokenizer_of(path), None)
    model = checkpoint.record.model
    if trust_code:
        model.run_stored_code()
    model.require_code_has_run()
    tokenizer = tokenizer_of_checkpoint(checkpoint)
    return Saved(model, partial(_checkpoint_weight, checkpoint), tokenizer, checkpoint)


def _checkpoint_of_run(run_dir: Path) -> Checkpoint:
    checkpoint = newest_checkpoint(run_dir / "checkpoints")
    if checkpoint is None:
        raise UserError(f"the run in {run_dir} has no checkpoint yet")
    require_sound(checkpoint)
    return checkpoint


def _cached_checkpoint(address: str) -> Checkpoint:
    """Download the weights and the tokenizer of a checkpoint, or of a run's newest, into the cache folder."""
    try:
        url = folder_or_url(address)
    except ValueError as error:
        raise UserError(str(error)) from None
    places = remote.checkpoints_at(url)
    if not places:
        raise UserError(f"{url} is neither a checkpoint nor a run that has one")
    newest = places[-1]
    record = remote.read_record(newest)
    run_dir = cache_folder() / "models" / digest(newest, record.crc32)
    checkpoint = Checkpoint(run_dir / "checkpoints" / folder_name(record.step), record, newest)
    if newest != url:
        require_sound(checkpoint)
    for file in record.crc32:
        if file.startswith("weights/"):
            remote.download(checkpoint, file)
    remote.download_tokenizer(checkpoint, run_dir)
    remote.complete_download(checkpoint)
    return checkpoint


def _checkpoint_weight(checkpoint: Checkpoint, name: str, shape: Sequence[int]) -> Tensor:
    verify(checkpoint, weight_file(name))
    return load((checkpoint.path / weight_file(name)).read_bytes())["weight"].view(tuple(shape))


def check_source(model: ModelConfig, used: TokenizerRecord) -> None:
    """Fetch the weights that a run starts from, if any. Refuse them if they are faulty or know other ids."""
    if model.init_from:
        check_pretrained_tokenizer(model.init_from, used)
        first_weights(model, seed=0)


def vocabulary_of(tokenizer: Tokenizer, pretrained: bool = False, as_declared: bool = False) -> Vocabulary:
    """`pretrained` says that the weights began as another model's, and `as_declared` that they still are."""
    spec = tokenizer.spec()
    files = {SPEC: exported_spec(tokenizer, spec)}
    if CHAT_TEMPLATE in spec.files:
        files[CHAT_TEMPLATE] = spec.files[CHAT_TEMPLATE]
    settings = exported_settings(tokenizer, spec, pretrained, as_declared)
    return Vocabulary(files, settings, tokenizer.record.model_dump(exclude={"name"}))
