"""Timing by the GPU's own clock, for `race`."""

import math

import torch

from benchmarks.race import Meter
from tests.gpu.graphs import capture

DEVICE = "cuda"
_TURN_SECONDS = 0.03


def _seconds_per_call(run, calls):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls


def _timer(run):
    run()
    calls = math.ceil(_TURN_SECONDS / _seconds_per_call(run, 1))
    return lambda: _seconds_per_call(run, calls)


def _peak_memory(run):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


#: Every contender is a CUDA graph.
GRAPHED = Meter(lambda run: _timer(capture(run)[0].replay), _peak_memory)
#: None is, ours included. For races against cuSOLVER, which torch cannot capture.
EAGER = Meter(_timer, _peak_memory)
