"""A device's peak rate, against which MFU is measured."""

import torch

from longcarry.configs.schema import Config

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
