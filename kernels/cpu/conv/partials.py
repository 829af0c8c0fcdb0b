"""The last step of a weight's gradient that was summed in shares."""

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import copy_stack
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.sums import add_shares
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View

_BLOCK_FILTERS = 32


def partials_for(taps: Tensor, shares: int) -> Tensor:
    """Room for each share's result. One share writes straight into `taps`."""
    return taps[None] if shares == 1 else temporary(taps, shares, *taps.shape)


@jit
def _copy_filters(task: int, source: View, target: View) -> None:
    across = ceil_div(source.shape[4], _BLOCK_FILTERS)
    group, first = task // across, task % across * _BLOCK_FILTERS
    for stack in range(source.shape[1]):
        filters = source[group, stack, :, :, first : first + _BLOCK_FILTERS]
        copy_stack(filters, target[group, stack, :, :, first:])


def copy_taps(source: Tensor, target: Tensor) -> None:
    """Copy between any layouts of a weight."""
    across = ceil_div(source.shape[4], _BLOCK_FILTERS)
    cost = 16 * source[0].numel() // across
    launch(_copy_filters, source, target, tasks=len(source) * across, cost=cost)


def add_partials(partials: Tensor, taps: Tensor) -> None:
    """Finish `taps`, for which `partials_for` was asked."""
    if len(partials) > 1:
        add_shares(partials.flatten(1)[None], partials[0].view(1, -1))
        copy_taps(partials[0], taps)
