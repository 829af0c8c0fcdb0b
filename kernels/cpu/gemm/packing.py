"""Copies right-hand matrices into contiguous panels, the order in which the tiles read them."""

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import clear, copy_stack
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, strided

_STACK_AXES = 5  # groups, two axes of matrices, rows, columns


@jit
def _pack_panel(task: int, matrices: View, packed: View, is_reversed: bool) -> None:
    width, target = packed.shape[3], packed[task]
    panel_count = ceil_div(matrices.shape[4], width)
    first = task % panel_count * width
    source = matrices[task // panel_count, :, :, :, first : first + width]
    stacks, count, depth, columns = source.shape
    for index in range(len(target)):
        clear(target[index, :depth, columns:])
        clear(target[index, depth:])
    if is_reversed:
        target = strided(target[len(target) - 1], target.shape, (-target.strides[0], width, 1))
    for stack in range(stacks):
        copy_stack(source[stack], target[stack * count :])


def as_one_stack(taps: Tensor) -> Tensor:
    """(groups, kernel rows, kernel columns, ...) with its taps in one row, if a view can be so."""
    _, rows, columns, *_ = taps.shape
    is_flat = 1 in (rows, columns) or taps.stride(1) == columns * taps.stride(2)
    return taps.flatten(1, 2).unsqueeze(1) if is_flat else taps


def pack_panels(
    matrices: Tensor, width: int, *, depth: int = 0, is_reversed: bool = False
) -> Tensor:
    """Cut (count, rows, columns) into contiguous (panels, count, max(rows, depth), width).

    A convolution's (groups, kernel rows, kernel columns, rows, columns) gives each group's panels
    in turn. The padding is zeros. `is_reversed` reverses the order of the matrices.
    """
    matrices = as_one_stack(matrices[(None,) * (_STACK_AXES - matrices.ndim)])
    groups, stacks, count, rows, columns = matrices.shape
    shape = groups * ceil_div(columns, width), stacks * count, max(rows, depth), width
    packed = temporary(matrices, *shape)
    if packed.numel() > 0:
        cost = 4 * packed[0].numel()
        launch(_pack_panel, matrices, packed, is_reversed, tasks=len(packed), cost=cost)
    return packed
