"""The torch dtype for each value of `train.precision` and `--precision`."""

import torch

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
