"""How the staged algorithms divide up the gradients of the weight and the bias.

Both are sums over all strips. A task sums one share of the strips for one group of input and output
channels. The shares depend on the shapes alone, so the thread count cannot change the rounding.
"""

from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.convolution import Problem
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.conv.strips import (
    Geometry,
    Grid,
    Source,
    Strip,
    geometry_of,
    make_grid,
    read_source,
    read_window,
    used_part,
    window_corner,
    window_shape,
)
from mlfast.kernels.cpu.copy import clear, copy, copy_stack
from mlfast.kernels.cpu.epilogue import absent
from mlfast.kernels.cpu.gemm.packing import as_one_stack
from mlfast.kernels.cpu.gemm.tiles import panel_width, panels, tileable
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import broadcast
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, strided

_FEWEST_TASKS, _MOST_TASKS = 8, 64
# In outputs. A share ends with a transform and adds a matrix to the final sum, so only a layer that
# would have too few tasks gets short ones.
_SHORTEST_SHARE, _USUAL_SHARE = 1024, 4096
GROUP_CHANNELS = 64  # with more, the sums fall far out of L2; with fewer, transforms dominate


class Shares(NamedTuple):
    """The operands, and each task's results. The weight's are as `direct.correlate` has them."""

    inputs: View
    gradient: Source
    geometry: Geometry
    grid: Grid
    share_strips: int
    output_groups: int
    weight_sums: View  # (shares, input groups * output groups, kernel rows, run, output channels)
    bias_sums: View  # (shares, input groups * output groups, output channels)


class StripPair(NamedTuple):
    """A task's scratch memory."""

    window: View  # one strip's inputs
    gradient: View  # (strip rows, strip columns, output channels)
    staging: View


@jit
def start_task(task: int, job: Shares) -> tuple[int, int, int, View, View]:
    """Return a task's first strip, end strip and group, and its sums. The bias's are cleared."""
    groups = job.weight_sums.shape[1]
    share, group = task // groups, task % groups
    weight, bias = job.weight_sums[share, group], job.bias_sums[share, group : group + 1]
    clear(bias)
    first = share * job.share_strips
    return first, min(first + job.share_strips, job.grid.strips), group, weight, bias[0]


@jit
def read_inputs(job: Shares, strip: Strip, group: int, window: View) -> None:
    """Fill `window` with a group's input channels."""
    first = group // job.output_groups * window.shape[2]
    top, left = window_corner(job.geometry, strip)
    inputs = job.inputs[strip.image, :, :, first : first + window.shape[2]]
    read_window(inputs, top, left, used_part(window))


@jit
def source_of(job: Shares, group: int) -> Source:
    """The gradient of a group's output channels."""
    (pixels, mask, pool), count = job.gradient, job.bias_sums.shape[2]
    first = group % job.output_groups * count
    return Source(pixels[:, :, :, first : first + count], mask[:, :, :, first:], pool)


@jit
def read_strip(job: Shares, strip: Strip, group: int, buffers: StripPair, bias_sums: View) -> None:
    """Fill `buffers` with a group's channels, and add the strip's gradient to `bias_sums`."""
    read_inputs(job, strip, group, buffers.window)
    source = source_of(job, group)
    read_source(source, strip.image, strip.top, strip.left, buffers.gradient, buffers.staging)
    gradient = panels(buffers.gradient)
    for panel in range(gradient.shape[2] if group < job.output_groups else 0):
        total = broadcast(0, gradient)
        for row in range(0, len(gradient), 2):
            for column in range(strip.columns):
                total += gradient[row, column, panel] + gradient[row + 1, column, panel]
        panels(bias_sums)[panel] += total


@jit
def _add_shares(shares: View) -> None:
    """Leave the sum of `shares`, (shares, rows) of vectors, in the first."""
    for row in range(shares.shape[1]):
        total = shares[0, row]
        for share in range(1, len(shares)):
            total += shares[share, row]
        shares[0, row] = total


@jit
def _store_panel(task: int, job: Shares, group_in: int, weight_out: View, bias_out: View) -> None:
    """Sum the shares of one panel of one group. weight_out: (kernel rows, columns, in, out)."""
    weight, bias = panels(job.weight_sums), panels(job.bias_sums)
    _, _, kernel_rows, _, panel_count = weight.shape
    group, panel, width = (
        task // panel_count,
        task % panel_count,
        job.bias_sums.shape[2] // panel_count,
    )
    first_in = group // job.output_groups * group_in
    first_out = (group % job.output_groups * panel_count + panel) * width
    out = weight_out[:, :, first_in : first_in + group_in, first_out : first_out + width]
    if out.shape[3] == 0:
        return
    for i in range(kernel_rows):
        _add_shares(weight[:, group, i, :, panel])
        total = job.weight_sums[0, group, i, :, panel * width :]
        copy_stack(
            strided(total, out[i].shape, (group_in * total.strides[0], *total.strides)), out[i]
        )
    if first_in == 0 and len(bias_out) > 0:
        _add_shares(bias[:, group : group + 1, panel])
        copy(job.bias_sums[0, group:, panel * width :][:1, : out.shape[3]], bias_out[:, first_out:])


def _split_channels(channels: int, multiple: int) -> tuple[int, int]:
    """Return the number of groups, and the channels in each."""
    size = round_up(ceil_div(channels, ceil_div(channels, GROUP_CHANNELS)), multiple)
    return ceil_div(channels, size), size


def divide(
    problem: Problem, inputs: Tensor, gradient: Source, tile: int, channel_multiple: int
) -> tuple[Shares, StripPair]:
    """Cut the sums into tasks, for strips of `tile` rows."""
    dtype, geometry = problem.dtype, geometry_of(problem)
    grid = make_grid(problem.images, *problem.out_size, tile)
    input_groups, group_in = _split_channels(problem.channels, channel_multiple)
    output_groups, group_out = _split_channels(problem.filters, panel_width(dtype))
    groups, outputs = input_groups * output_groups, grid.strips * tile * grid.strip_columns
    wanted = max(
        min(ceil_div(_FEWEST_TASKS, groups), outputs // _SHORTEST_SHARE),
        min(_MOST_TASKS // groups, outputs // _USUAL_SHARE),
        1,
    )
    share_strips = ceil_div(grid.strips, 1 << (wanted.bit_length() - 1))  # even for most machines
    tasks, (height, width) = (ceil_div(grid.strips, share_strips), groups), problem.kernel
    weight_sums = temporary(inputs, *tasks, height, tileable(width * group_in), group_out)
    bias_sums = temporary(inputs, *tasks, group_out)
    job = Shares(
        inputs, gradient, geometry, grid, share_strips, output_groups, weight_sums, bias_sums
    )
    strip = Scratch(dtype, (tile, grid.strip_columns, group_out))
    return job, StripPair(Scratch(dtype, (*window_shape(geometry, grid), group_in)), strip, strip)


def task_count(job: Shares) -> int:
    """For `launch`."""
    return job.bias_sums.shape[0] * job.bias_sums.shape[1]


def task_cost(job: Shares) -> int:
    """For `launch`."""
    return job.share_strips * job.grid.tile * job.grid.strip_columns * job.weight_sums[0, 0].numel()


def store(job: Shares, buffers: StripPair, out: Tensor, bias: Tensor | None) -> None:
    """Add up the tasks' results, into the gradients of the taps and the bias."""
    count, groups, group_out = job.bias_sums.shape
    panel_count = group_out // panel_width(out.dtype)
    group_in, sums = buffers.window.shape[2], job.weight_sums
    if sums.shape[3] == out.shape[2] * group_in:  # so all taps can be transposed together
        out = as_one_stack(out)
        job = job._replace(weight_sums=sums.view(count, groups, out.shape[1], -1, group_out))
    launch(
        _store_panel,
        job,
        group_in,
        out[0],
        absent(out.dtype, 2) if bias is None else bias[None],
        tasks=groups * panel_count,
        cost=(count + 4) * job.weight_sums[0, 0].numel() // panel_count,
    )
