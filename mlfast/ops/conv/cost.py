"""Predicts whether the CPU kernels or torch will be faster on a call, on this many threads."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from mlfast.kernels.convolution import Problem, phases
from mlfast.kernels.epilogue import Pool
from mlfast.kernels.sizes import ceil_div
from mlfast.ops.conv.arguments import Geometry
from mlfast.ops.dispatch.internals import constant_when_compiled

if TYPE_CHECKING:
    from mlfast.kernels.cpu.conv.choice import Setting

TORCH_FORWARD, TORCH_INPUT, TORCH_WEIGHT = "torch", "torch input gradient", "torch weight gradient"
TORCH_POOL, TORCH_UNPOOL = "torch pooling", "torch pooling gradient"

_FEWEST_PRODUCTS = 1 << 19  # with fewer, no gain could repay compiling a kernel
_FLOAT64_SLOWDOWN = 3  # torch has no fast float64 convolution
_MARGIN = 1.1  # in doubt, torch


def torch_work(problem: Problem, setting: "Setting") -> dict[str, float]:
    """What the time of any of torch's three passes depends on."""
    from mlfast.kernels.cpu.conv.choice import traffic
    from mlfast.kernels.cpu.target import lane_count

    lanes, steps = lane_count(problem.dtype), problem.pixels * problem.groups * problem.taps
    is_depthwise = problem.groups > 1 and problem.channels == problem.filters == 1
    products = steps * problem.channels * ceil_div(problem.filters, lanes) * (not is_depthwise)
    return traffic(problem, setting) | {
        "products": products,
        "grouped products": products * (problem.groups > 1),
        "idle lanes": steps * problem.filters * (-problem.channels % lanes) * (not is_depthwise),
        "depthwise products": steps * is_depthwise,
    }


def pooling_work(problem: Problem, setting: "Setting") -> dict[str, float]:
    """Of the 2 x 2 pooling that our kernels do on the way, and torch in a pass of its own."""
    return {
        "calls": 1,
        "values": problem.outputs,
        "planar values": problem.outputs * setting.is_planar,
    }


@constant_when_compiled
def kernels_win(
    options: tuple[Any, ...],
    dtype: torch.dtype,
    input: Sequence[int],
    weight: Sequence[int],
    is_planar: bool,
    is_masked: bool,
    pool: int,
    for_input: bool,
    for_weight: bool,
) -> bool:
    """For a `Geometry`, these shapes of four axes, and the gradients that are needed."""
    geometry = Geometry(*options)
    problem = geometry.problem(dtype, input, weight)._replace(is_max_pooled=pool == Pool.MAX)
    if problem.pixels * problem.weights < _FEWEST_PRODUCTS:
        return False
    from mlfast.kernels.cpu.conv import choice

    threads, setting = torch.get_num_threads(), choice.Setting(is_planar, is_masked, True)
    # On one thread, torch multiplies a small batch's planes as they lie if the kernel is 1 x 1.
    is_product = problem.taps == threads == 1 and problem.stride == (1, 1) and problem.images < 16
    work = torch_work(problem, setting._replace(is_planar=is_planar and not is_product))
    # A transposed layer's forward pass is its problem's input gradient, and the other way round.
    needs = [True, for_input][:: -1 if geometry.is_transposed else 1]
    candidates = [
        (needs[0], TORCH_FORWARD, choice.FORWARD, [problem]),
        (needs[1], TORCH_INPUT, choice.FORWARD, [phase.problem for phase in phases(problem)]),
        (for_weight, TORCH_WEIGHT, choice.GRADIENT, [problem]),
    ]
    ours = theirs = 0.0
    for is_needed, name, algorithms, parts in candidates:
        if is_needed:
            theirs += choice.nanoseconds(name, work, threads)
            for part in parts:
                best = choice.cheapest(algorithms, part, setting)  # type: ignore[type-var]
                ours += choice.cost(best, part, setting, threads)  # type: ignore[arg-type]
    for name in (TORCH_POOL, TORCH_UNPOOL)[: bool(pool) * (1 + (for_input or for_weight))]:
        theirs += choice.nanoseconds(name, pooling_work(problem, setting), threads)
    return _MARGIN * ours < theirs * (_FLOAT64_SLOWDOWN if dtype == torch.float64 else 1)
