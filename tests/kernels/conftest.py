import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter


@pytest.fixture(autouse=True)
def interpreter_rounds_to_fp8_as_a_gpu_does(monkeypatch):
    """Triton's interpreter loses the carry when it rounds up to a power of two, which quarters some values."""
    convert = interpreter._convert_float

    def converted(values, source, target, rounding):
        if (source, target) != (tl.float32, tl.float8e5):
            return convert(values, source, target, rounding)
        largest = torch.finfo(torch.float8_e5m2).max
        return torch.tensor(values).clamp(-largest, largest).to(torch.float8_e5m2).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", converted)
