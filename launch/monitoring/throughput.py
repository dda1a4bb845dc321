"""The figures behind MFU."""

from collections.abc import Mapping, Sequence
from math import prod

import torch

from longcarry.configs.schema import Config, ModelConfig
from longcarry.model.weights import part_of

# Dense bf16 TFLOP/s from the makers' data sheets. The first match in the device's name counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}


def peak_flops(config: Config, device: torch.device) -> float | None:
    if config.log.peak_tflops:
        return config.log.peak_tflops * 1e12
    if device.type != "cuda" or config.train.precision != "bf16":
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak * 1e12 for model, peak in PEAK_TFLOPS.items() if model in name), None)


def flops_per_token(
    model: ModelConfig, shapes: Mapping[str, Sequence[int]], attended_keys: float, frozen: bool = False
) -> float:
    """Matrix products, forward and backward. Recomputed activations and masked keys do not count."""
    layers, total = model.num_hidden_layers, 0.0
    for name, shape in shapes.items():
        if name.endswith(("W_dk", "W_dv")):
            total += 4 * prod(shape) * int(name.split(".")[1])  # once for each source, and sources take no gradient
        elif len(shape) == 2 and (name != "embed_tokens.weight" or model.tie_word_embeddings):
            total += (4 if frozen and part_of(name) == "backbone" else 6) * prod(shape)
    total += 12 * layers * model.hidden_size * attended_keys
    if model.has_linear_path:
        total += 6 * layers * (model.num_attention_heads + model.num_key_value_heads) * model.head_dim**2
    if model.has_depth_path:
        total += 12 * model.hidden_size * layers * (layers - 1) / 2
    return total
