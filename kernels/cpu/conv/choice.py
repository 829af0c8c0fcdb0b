"""The table of algorithms, and the cost model that chooses among them.

A time is the sum of an algorithm's `Work`, each kind at the rate that `rates.json` has for this
vector width. `python -m benchmarks.fit_costs` measures the rates.
"""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import torch

from mlfast.kernels.convolution import Problem
from mlfast.kernels.cpu.conv import (
    depthwise,
    direct,
    folded,
    implicit,
    implicit_gradient,
    pooled_gradient,
)
from mlfast.kernels.cpu.conv.algorithm import Algorithm, GradientAlgorithm, Work
from mlfast.kernels.cpu.conv.winograd import forward as winograd
from mlfast.kernels.cpu.conv.winograd import gradient as winograd_gradient
from mlfast.kernels.cpu.conv.winograd import signals
from mlfast.kernels.cpu.target import MULTIPLIES_HALVES, VECTOR_BITS
from mlfast.kernels.precision import HIGH, planning

FORWARD = (
    implicit.FORWARD,
    depthwise.FORWARD,
    winograd.FORWARD,
    winograd.LEAN,
    signals.FORWARD,
    direct.FORWARD,
    folded.FORWARD,
    implicit.ROUNDED,
    winograd.ROUNDED,
    signals.ROUNDED,
)
GRADIENT = (
    implicit_gradient.GRADIENT,
    depthwise.GRADIENT,
    winograd_gradient.GRADIENT,
    direct.GRADIENT,
    pooled_gradient.GRADIENT,
    implicit_gradient.ROUNDED,
    winograd_gradient.ROUNDED,
)

RATES_FILE = Path(__file__).with_name("rates.json")
FURTHER_THREAD = "further thread"
_WORTH_A_THREAD = 20e3  # nanoseconds


class Setting(NamedTuple):
    """What a pass must do beside its arithmetic."""

    is_planar: bool = False  # it reads or writes images whose channels are apart
    is_masked: bool = False  # or that have a mask or are pooled
    packs_weight: bool = False


@functools.cache
def rates() -> dict[str, Work]:
    """Nanoseconds on one core, by algorithm and kind of work."""
    return json.loads(RATES_FILE.read_text())["512" if VECTOR_BITS == 512 else "256"]


def traffic(problem: Problem, setting: Setting) -> Work:
    """The work that every algorithm has, though each at its own rate."""
    values = (problem.inputs + problem.outputs) * problem.dtype.itemsize / 4
    return {
        "calls": 1,
        "values": values,
        "planar values": values * setting.is_planar,
        "masked values": problem.outputs * setting.is_masked,
        "packed weights": problem.weights * setting.packs_weight,
    }


def nanoseconds(name: str, work: Work, threads: int = 1) -> float:
    """The time of a call. Each further thread adds a share of the first one's speed."""
    rate = rates()[name]
    shared = sum(rate[kind] * count for kind, count in work.items() if kind != "calls")
    further = min(threads - 1, shared / _WORTH_A_THREAD)
    return rate["calls"] + shared / (1 + further * rate[FURTHER_THREAD])


def cost(
    algorithm: Algorithm | GradientAlgorithm, problem: Problem, setting: Setting, threads: int = 1
) -> float:
    """In nanoseconds."""
    return nanoseconds(algorithm.name, algorithm.work(problem) | traffic(problem, setting), threads)


def cheapest[Either: (Algorithm, GradientAlgorithm)](
    algorithms: tuple[Either, ...], problem: Problem, setting: Setting
) -> Either:
    """The choice ignores the number of threads, which must not change a result."""
    may_round = planning.precision == HIGH and problem.dtype == torch.float32 and MULTIPLIES_HALVES
    usable = [x for x in algorithms if x.supports(problem) and (may_round or not x.is_rounded)]
    return min(usable, key=lambda algorithm: cost(algorithm, problem, setting))
