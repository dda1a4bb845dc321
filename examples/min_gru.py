"""A memory of one's own: a gated recurrence after the minGRU of "Were RNNs All We Needed?" (Feng et al., 2024)."""

import torch.nn.functional as F
from torch import Tensor, nn

from longcarry.configs.section import PositiveInt, Section
from longcarry.model.block import Execution, Statistics, parameter, sample
from longcarry.model.initial import constant, normal
from longcarry.model.memory import InjectedMemory, Injector, MemoryState, Shapes, Weight


class Options(Section):
    width: PositiveInt = 64
    gate_bias: float = -3.0


class MinGRUInjector(Injector):
    def __init__(self, hidden_size: int, width: int, execution: Execution) -> None:
        super().__init__(execution)
        self.write = nn.Linear(hidden_size, 2 * width, bias=False)
        self.gate_bias = parameter(width)
        self.read = nn.Linear(width, hidden_size, bias=False)

    def mix(self, x: Tensor, starts: Tensor, state: MemoryState) -> tuple[Tensor, MemoryState, Statistics]:
        gates_and_values = self.write(F.rms_norm(x, x.shape[-1:], eps=1e-6))
        bias = self.gate_bias.to(state["h"].dtype)
        # h = (1 - g) h_before + g tanh(value), where h_before is zero at a start.
        h, h_last = self.execution.kernels.gated_scan(gates_and_values, bias, starts, state["h"], None, None)
        statistics = {"h_norm": sample(h).norm(dim=-1).mean(1)}
        return self.read(h), {"h": h_last}, statistics


class MinGRU(InjectedMemory[Options]):
    def build(self, execution: Execution) -> Injector:
        return MinGRUInjector(self.model.hidden_size, self.options.width, execution)

    def state_shapes(self) -> Shapes:
        return {"h": [self.options.width]}

    def weights(self, layer: int) -> dict[str, Weight]:
        return {
            "write.weight": Weight(normal(self.model.hidden_size**-0.5)),
            "gate_bias": Weight(constant(self.options.gate_bias)),
            "read.weight": Weight(constant(0)),  # so that adding it to a trained model changes nothing
        }
