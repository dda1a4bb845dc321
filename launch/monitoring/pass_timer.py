"""Time a rank's forward and backward passes. A step's wall time is no use for that: collectives make it equal."""

import time
from collections.abc import Callable

import torch


class PassTimer:
    """On a GPU it records events, so the host never waits inside a pass."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._spans: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []
        self._seconds = 0.0

    def timed[**P, T](self, passes: Callable[P, T]) -> Callable[P, T]:
        def on_gpu(*arguments: P.args, **options: P.kwargs) -> T:
            began = _recorded_event()
            outcome = passes(*arguments, **options)
            self._spans.append((began, _recorded_event()))
            return outcome

        def on_cpu(*arguments: P.args, **options: P.kwargs) -> T:
            began = time.perf_counter()
            outcome = passes(*arguments, **options)
            self._seconds += time.perf_counter() - began
            return outcome

        return on_gpu if self._on_gpu else on_cpu

    def take_seconds(self) -> float:
        """The passes' time since the last call. Call it after the step, when the device has finished them."""
        seconds = self._seconds
        for began, ended in self._spans:
            ended.synchronize()
            seconds += began.elapsed_time(ended) / 1000
        self._spans = []
        self._seconds = 0.0
        return seconds


def _recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
