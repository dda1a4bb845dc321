"""What a CPU can show of the FlexAttention path."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from longcarry.kernels import checks
from longcarry.kernels.backends import PORTABLE
from longcarry.kernels.window_attention import flex
from tests.support import DEVICE, shape


def window_case(window, length, softcap=None):
    model = shape(
        hidden_size=96, num_attention_heads=6, num_key_value_heads=2, window=window, moda={"softcap": softcap}
    )
    return next(c for c in checks.cases(model, torch.float32, DEVICE, length) if c.operation == "window_attention")


def listed(counts, indices):
    return [sorted(row[:count]) for count, row in zip(counts.flatten(), indices.flatten(0, 2).tolist(), strict=True)]


@pytest.mark.parametrize(("window", "length"), [(1, 1), (8, 100), (128, 256), (300, 333), (512, 640)])
def test_tile_lists_are_those_that_flex_derives_from_the_dense_mask(window, length):
    first = window_case(window, length).arguments[3]
    ours = flex.block_mask(first, window)
    dense = create_block_mask(ours.mask_mod, 2, 1, *ours.seq_lengths, device=DEVICE)
    for kind in ("kv", "full_kv", "q", "full_q"):
        lists = (listed(getattr(m, f"{kind}_num_blocks"), getattr(m, f"{kind}_indices")) for m in (ours, dense))
        assert next(lists) == next(lists), kind


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_uncompiled_flex_matches_the_portable_back_end(softcap, monkeypatch):
    monkeypatch.setattr(flex, "compiled_flex_attention", flex_attention)
    case = window_case(40, 75, softcap)
    outputs = (checks.call(k, case) for k in (PORTABLE._replace(window_attention=flex.window_attention), PORTABLE))
    assert max(map(checks.relative_error, *outputs)) < 1e-5
