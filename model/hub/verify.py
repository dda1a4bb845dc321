"""Load an export as its users will, and compare its logits with those of the model that it was written from."""

import gc
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from longcarry.configs.errors import UserError
from longcarry.configs.schema import ModelConfig
from longcarry.kernels.checks import relative_error
from longcarry.model.state import State
from longcarry.model.weights import WeightOf, assemble

TOKENS = 96
TOLERANCE = 1e-3  # both sides compute in fp32, but a stock Qwen2 sums in another order


@torch.no_grad()
def verify_export(folder: Path, model: ModelConfig, weight_of: WeightOf, dtype: torch.dtype, stock: bool) -> float:
    """Returns the logits' relative error. The two models are in memory one after the other."""
    tokens = torch.randint(model.vocab_size, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    expected = _own_logits(model, weight_of, dtype, tokens)
    gc.collect()
    actual = _exported_logits(folder, stock, tokens)
    error = relative_error(actual.nan_to_num(), expected.nan_to_num())  # a diverged run may be exported to be studied
    if error > TOLERANCE:
        raise UserError(f"the export's logits differ from the model's by {error:.1e}, so it was not kept")
    return error


def _own_logits(model: ModelConfig, weight_of: WeightOf, dtype: torch.dtype, tokens: Tensor) -> Tensor:
    def as_exported(name: str, shape: Sequence[int]) -> Tensor:
        return weight_of(name, shape).to(dtype).float()

    decoder = assemble(model, as_exported).eval()
    starts = torch.arange(tokens.shape[1])[None] == 0
    return decoder(tokens, starts, State.for_decoding(model, rows=1)).logits


def _exported_logits(folder: Path, stock: bool, tokens: Tensor) -> Tensor:
    from transformers import Qwen2ForCausalLM, logging  # slow to import

    # This is the export's own file. Asking transformers to trust the folder would copy it into the user's cache.
    from longcarry.model.hub.modeling_longcarry import LongcarryForCausalLM

    logging.disable_progress_bar()
    model_class = Qwen2ForCausalLM if stock else LongcarryForCausalLM
    loaded, report = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if misfits := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise UserError(f"the export's weights do not fit its config at {misfits[0]}, so it was not kept")
    return loaded(tokens).logits
