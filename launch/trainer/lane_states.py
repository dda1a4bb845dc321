"""The carried state of a rank's groups of lanes. With `train.offload_state`, a group that waits has it on the host."""

import torch
from torch import Tensor

from longcarry.launch.engine.engine import Engine
from longcarry.model.state import State


class LaneStates:
    """Copies to and from the host are queued on the device's stream, so the host does not wait for them."""

    def __init__(self, engine: Engine, groups: int) -> None:
        self._device = engine.ranks.device
        self._is_offloaded = bool(engine.config.train.offload_state) and groups > 1
        self._states = [self._stored(engine.zero_state()) for _ in range(groups)]

    def _stored(self, state: State) -> State:
        return state.map(to_host) if self._is_offloaded else state

    def fetch(self, group: int) -> State:
        state = self._states[group]
        return state.map(lambda x: x.to(self._device, non_blocking=True)) if self._is_offloaded else state

    def keep(self, group: int, state: State) -> None:
        if not self._is_offloaded:
            self._states[group] = state
            return
        for stored, new in zip(self._states[group].tensors().values(), state.tensors().values(), strict=True):
            stored.copy_(new, non_blocking=True)

    def clear_non_finite_rows(self) -> None:
        for group in range(len(self._states)):
            self.keep(group, self.fetch(group).without_non_finite_rows())

    def at_rest(self) -> list[State]:
        """Every group's state where it lies, once no copy is under way."""
        wait_for_copies(self._device)
        return self._states

    def free(self) -> None:
        self._states.clear()


def to_host(tensor: Tensor) -> Tensor:
    """A copy. From a GPU it goes to pinned memory, and is there only after `wait_for_copies`."""
    return tensor.detach().to("cpu", copy=True, non_blocking=True, memory_format=torch.contiguous_format)


def wait_for_copies(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
