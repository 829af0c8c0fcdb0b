"""Forward pass, loss, backward pass and update, for many batches in one launch.

Every sum is made by one task in one order, so results do not depend on how tasks are cut.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.copy import gather_rows
from mlfast.kernels.cpu.functions import sigmoid
from mlfast.kernels.cpu.matmul import (
    DOT_ROWS,
    PANEL_REGISTERS,
    multiply,
    multiply_transposed,
    panel_width,
    panels,
    tileable,
)
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.mlp import optimizers
from mlfast.kernels.cpu.mlp.layout import Layer, Network, layer_of, make_network, places
from mlfast.kernels.cpu.mlp.loss import column_numbers, cross_entropy
from mlfast.kernels.cpu.simd import convert, lanes, maximum, where
from mlfast.kernels.cpu.team import Team, claim, join, launch_team, share_of, task_of, team_size
from mlfast.kernels.cpu.threads import Scratch
from mlfast.kernels.cpu.view import View, vectors

_BLOCK_ROWS = 64  # with a block of units' weights, their inputs stay in L2
_BLOCK_UNITS = 48  # whole vectors at any width, and whole tiles of both kinds
_BLOCK_DEPTH = 128  # each row of a wide matrix is on a page of its own, and the TLB is small
# A block of the gradient stays in L1 until it is applied. Long rows stream best from memory.
_UPDATED_UNITS, _UPDATED_PANELS = 12, 64


class _Examples(NamedTuple):
    x: View
    y: View
    rows: View  # the batches, end to end
    losses: View  # one for each of `rows`
    hits: View


@jit
def _row_blocks(size: int, team: Team) -> int:
    return min(round_up(ceil_div(size, _BLOCK_ROWS), team.size), ceil_div(size, DOT_ROWS))


@jit
def _rows_of(block: int, blocks: int, size: int) -> tuple[int, int]:
    """Whole tiles. Rows past `size` hold leftovers, which reach neither loss nor gradient."""
    first, end = share_of(ceil_div(size, DOT_ROWS), block, blocks)
    return DOT_ROWS * first, DOT_ROWS * end


@subroutine
def _forward(
    layer: Layer, first: int, end: int, unit: int, is_hidden: bool, is_sigmoid: int
) -> None:
    """Compute one block of a layer's outputs, and the 1 after them if that is in the block."""
    units = min(_BLOCK_UNITS, layer.units - unit)
    weights = vectors(layer.state)[0, unit : unit + (2 if units == 1 else units)]
    for row in range(first, end, DOT_ROWS):
        multiply_transposed(vectors(layer.inputs)[row:], weights, layer.outputs[row:, unit:])
    for row in range(first, end if is_hidden else first):
        outputs = vectors(layer.outputs)[
            row, unit // lanes(weights) : (unit + _BLOCK_UNITS) // lanes(weights)
        ]
        for index in range(len(outputs)):
            column = column_numbers(weights, index) + unit
            value = sigmoid(outputs[index]) if is_sigmoid else maximum(0, outputs[index])
            outputs[index] = where(
                column < layer.units, value, convert(column == layer.units, value)
            )


@subroutine
def _multiply_strip(left: View, right: View, out: View) -> None:
    """`out = left @ right`, where the last two are (rows, panels)."""
    for k in range(0, len(right), _BLOCK_DEPTH):
        for panel in range(right.shape[1]):
            multiply(left[:, k:], right[k : k + _BLOCK_DEPTH, panel], out[:, panel], k > 0)


@jit
def _backward(layer: Layer, rows: tuple[int, int], strip: tuple[int, int], is_sigmoid: int) -> None:
    """Carry the slopes back to a block of the layer's inputs, and through their activation."""
    (first, end), (left, right) = rows, strip
    slopes = panels(layer.input_slopes)[first:end, left:right]
    values = panels(layer.inputs)[first:end, left:right]
    weights = panels(layer.state)[0, : layer.units, left:right]
    _multiply_strip(layer.output_slopes[first:], weights, slopes)
    for row in range(len(slopes)):
        for panel in range(right - left):
            value, slope = values[row, panel], slopes[row, panel]
            slopes[row, panel] = (
                slope * (value * (1 - value)) if is_sigmoid else where(value <= 0, 0, slope)
            )


@jit
def _update(
    layer: Layer, size: int, unit: int, strip: tuple[int, int], rule: View, gradient: View
) -> None:
    """Update the weights of one block of units, from a strip of the inputs' panels."""
    (left, right), width = strip, lanes(gradient, PANEL_REGISTERS)
    units = min(len(gradient), layer.units - unit)
    inputs = panels(layer.inputs)[:size, left:right]
    _multiply_strip(layer.output_slopes[:, unit:].T, inputs, panels(gradient)[: tileable(units)])
    state = layer.state[:, unit : unit + units, left * width : right * width]
    if len(rule) == 3:
        optimizers.sgd(state, gradient, rule)
    else:
        optimizers.adam(state, gradient, rule)


@jit
def _step(team: Team, network: Network, batch: _Examples, rule: View, gradient: View) -> None:
    size, depth = len(batch.rows), len(network.table) - 2
    blocks = _row_blocks(size, team)
    while claim(team, blocks):
        first, end = _rows_of(task_of(team), blocks, size)
        gather_rows(batch.x, batch.rows[first:end], network.values[first:])

    for index in range(depth):
        layer = layer_of(network, index)
        parts = ceil_div(layer.units + (index < depth - 1), _BLOCK_UNITS)
        while claim(team, blocks * parts):
            task = task_of(team)
            first, end = _rows_of(task // parts, blocks, size)
            _forward(
                layer,
                first,
                end,
                task % parts * _BLOCK_UNITS,
                index < depth - 1,
                network.is_sigmoid,
            )

    layer = layer_of(network, depth - 1)
    while claim(team, blocks):
        first, end = _rows_of(task_of(team), blocks, size)
        for row in range(first, min(end, size)):
            batch.losses[row], batch.hits[row] = cross_entropy(
                layer.outputs[row],
                layer.units,
                batch.y[batch.rows[row]],
                1 / size,
                layer.output_slopes[row],
            )

    for index in range(depth - 1, -1, -1):
        layer = layer_of(network, index)
        width = panels(layer.inputs).shape[1]
        strips = min(width, round_up(ceil_div(width, panels(gradient).shape[1]), team.size))
        while index > 0 and claim(team, blocks * strips):
            task = task_of(team)
            rows, strip = (
                _rows_of(task // strips, blocks, size),
                share_of(width, task % strips, strips),
            )
            _backward(layer, rows, strip, network.is_sigmoid)
        parts = ceil_div(layer.units, len(gradient))
        while claim(team, strips * parts):
            task = task_of(team)
            strip = share_of(width, task // parts, strips)
            _update(layer, size, task % parts * len(gradient), strip, rule, gradient)


@jit
def _take_steps(
    member: int,
    team: Team,
    network: Network,
    data: _Examples,
    sizes: View,
    rules: View,
    gradient: View,
) -> None:
    join(team, member)
    start = 0
    for step in range(len(sizes)):
        end = start + sizes[step]
        batch = _Examples(
            data.x, data.y, data.rows[start:end], data.losses[start:], data.hits[start:]
        )
        _step(team, network, batch, rules[step], gradient)
        start = end


def take_steps(
    x: Tensor,
    y: Tensor,
    rows: Tensor,
    sizes: Tensor,
    state: Sequence[Sequence[Tensor]],
    rules: Tensor,
    is_sigmoid: bool,
) -> tuple[Tensor, Tensor]:
    """Update `state`: the weights and biases in turn, then as many moments of them as are used.

    `rules` has a row for each batch, for `optimizers`. Returns each row's loss, and 1 where its
    label was predicted.
    """
    most_rows = int(sizes.max())
    network = make_network(state[0][::2], most_rows, is_sigmoid)
    tensors = [tensor for group in state for tensor in group]
    packed = [place for which in range(len(state)) for place in places(network, which)]
    torch._foreach_copy_(packed, tensors)
    data = _Examples(x, y, rows, x.new_empty(len(rows)), x.new_empty(len(rows), dtype=torch.uint8))
    gradient = Scratch(x.dtype, (_UPDATED_UNITS, _UPDATED_PANELS * panel_width(x.dtype)), skew=0)
    members = team_size(4 * (most_rows + 8) * network.state.shape[1])
    launch_team(_take_steps, members, network, data, sizes, rules, gradient)
    torch._foreach_copy_(tensors, packed)
    return data.losses, data.hits
