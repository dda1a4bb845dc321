"""Finds, in a process on the null GPU, the faults that raise no error there."""

import ctypes
import traceback

import torch
from torch._dynamo.utils import counters
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.runtime.jit import JITFunction

from longcarry.launch.monitoring import monitor
from longcarry.launch.trainer import carry, loop, proof
from tests.cuda.stand_ins import around

ON_WAIT = ctypes.CFUNCTYPE(None)


class Observer:
    def __init__(self):
        self.faults = set()
        self.peaks = []
        self._phase = "start"  # then "proof", "dry step" and "steps", for each stage
        self._in_passes = False
        self._is_under_way = False
        self._proved = set()
        self._graphs = 0  # at the end of the proof
        self._follow_the_run()
        self._follow_kernels()
        self._lag_behind()
        self._on_wait = ON_WAIT(self._note_wait)
        hook = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "null_gpu_on_wait")
        hook.value = ctypes.cast(self._on_wait, ctypes.c_void_p).value

    def _follow_the_run(self):
        @around(proof, "_errors")
        def prove(errors, *arguments):
            self._phase = "proof"
            result = errors(*arguments)
            self._phase = "dry step"
            self._graphs = counters["stats"]["unique_graphs"]
            return result

        @around(loop.Trainer, "train_until")
        def take_steps(train_until, *arguments):
            self._phase = "steps"
            stop = train_until(*arguments)
            if late := counters["stats"]["unique_graphs"] - self._graphs:
                self.faults.add(f"recompilation: {late} graphs were compiled after the proof")
            self.peaks.append(torch.cuda.max_memory_allocated())
            self._phase = "start"
            self._is_under_way = False
            return stop

        @around(monitor, "continuation")
        def write_a_sample(continuation, *arguments):
            self._phase = "samples"
            text = continuation(*arguments)
            self._phase = "steps"
            return text

        def observed(procedure):
            def passes(*arguments):
                self._in_passes = self._is_under_way
                state = procedure(*arguments)
                self._in_passes = False
                # In a stage's very first pass, ZeRO-3 compares the ranks' order of layers.
                self._is_under_way = self._phase == "steps"
                return state

            return passes

        carry.PROCEDURES.update({name: observed(procedure) for name, procedure in carry.PROCEDURES.items()})

    def _follow_kernels(self):
        @around(CachingAutotuner, "run")
        def run_inductors(run, kernel, *arguments, **options):
            self._check_alignment(kernel, arguments)
            self._check_proved(kernel.fn.__name__, kernel.fn.src)
            return run(kernel, *arguments, **options)

        # Triton itself builds another binary for a pointer of another alignment.
        @around(JITFunction, "run")
        def run_ours(run, kernel, *arguments, **options):
            binary = run(kernel, *arguments, **options)
            self._check_proved(kernel.__name__, binary.hash)
            return binary

    def _lag_behind(self):
        """Inside a pass no event is done yet, so that code which waits only for a busy device waits here too."""

        @around(torch.cuda.Event, "query")
        def is_done(query, event):
            return query(event) and not self._in_passes

    def _check_alignment(self, kernel, arguments):
        names = list(kernel.triton_meta["signature"])
        for (index,), properties in kernel.triton_meta["configs"][0].items():
            is_assumed = ["tt.divisibility", 16] in properties
            if is_assumed and torch.is_tensor(arguments[index]) and arguments[index].data_ptr() % 16:
                self.faults.add(f"misaligned pointer: {names[index]} of {kernel.fn.__name__}")

    def _check_proved(self, name, code):
        if self._phase in ("start", "proof"):
            self._proved.add(code)
        elif code not in self._proved and self._phase != "samples":  # nothing is learned from those
            self.faults.add(f"unproved kernel: {name} first ran in the {self._phase}")

    def _note_wait(self):
        if self._in_passes:
            callers = [frame for frame in traceback.extract_stack()[:-1] if "/torch/" not in frame.filename]
            place = f"{callers[-1].filename}:{callers[-1].lineno}" if callers else "autograd's own code"
            self.faults.add(f"host wait inside a pass: {place}")
