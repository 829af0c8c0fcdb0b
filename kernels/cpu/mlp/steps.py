"""Forward pass, loss, backward pass and update, for many batches in one launch.

A wide layer's inputs are cut into strips, and a thread has the same strips in every phase. Their
weights and inputs then stay in its cache: passing them between cores takes as long as the products.
The strips follow from the shape alone, so results do not depend on the threads.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.copy import gather_rows
from mlfast.kernels.cpu.functions import sigmoid
from mlfast.kernels.cpu.gemm.tiles import (
    DOT_ROWS,
    PANEL_REGISTERS,
    multiply,
    multiply_transposed,
    panels,
    tileable,
)
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.mlp import optimizers
from mlfast.kernels.cpu.mlp.layout import (
    Layer,
    Network,
    layer_of,
    make_network,
    pairs,
    widest_strip,
)
from mlfast.kernels.cpu.mlp.loss import column_numbers, cross_entropy
from mlfast.kernels.cpu.simd import convert, lanes, maximum, where
from mlfast.kernels.cpu.team import Team, claim, join, share_of, task_of
from mlfast.kernels.cpu.threads import Scratch, launch_team, team_size
from mlfast.kernels.cpu.view import View, vectors

_BLOCK_ROWS = 64  # with a block of units' weights, their inputs stay in L2
_BLOCK_UNITS = 48  # whole vectors at any width, and whole tiles of both kinds
_BLOCK_DEPTH = 128  # each row of a wide matrix is on a page of its own, and the TLB is small
_UPDATED_UNITS = 12  # their gradient stays in L1 until it is applied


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
def _forward(layer: Layer, strip: int, rows: tuple[int, int], unit: int, fields: View) -> None:
    """Compute one strip's part of a block of the layer's fields."""
    units = max(2, min(_BLOCK_UNITS, layer.units - unit))
    inputs, weights = vectors(layer.inputs)[strip], vectors(layer.state)[0, strip, unit:][:units]
    for row in range(rows[0], rows[1], DOT_ROWS):
        multiply_transposed(inputs[row:], weights, fields[strip, row:, unit:])


@jit
def _add_strips(parts: View, units: int) -> None:
    """Leave the sum of one row's `parts` in the first, with zeros after its `units`."""
    terms = vectors(parts)
    for index in range(units // lanes(parts) + 1):
        total = terms[0, index]
        for strip in range(1, len(terms)):
            total += terms[strip, index]
        terms[0, index] = where(column_numbers(parts, index) < units, total, 0)


@jit
def _activate(fields: View, units: int, is_sigmoid: int, outputs: View) -> None:
    """Fill one row of the next layer's inputs, (strips, columns), up to the 1 that ends it."""
    targets = vectors(outputs)
    for strip in range(len(targets)):
        first = strip * targets.shape[1]
        for index in range(first, min(first + targets.shape[1], units // lanes(fields) + 1)):
            field, column = vectors(fields)[index], column_numbers(fields, index)
            value = sigmoid(field) if is_sigmoid else maximum(0, field)
            targets[strip, index - first] = where(
                column < units, value, convert(column == units, value)
            )


@subroutine
def _finish_rows(network: Network, index: int, batch: _Examples, first: int, end: int) -> None:
    """Turn a layer's fields into the next one's inputs, or into losses and their slopes."""
    layer, size = layer_of(network, index), len(batch.rows)
    for row in range(first, min(end, size)):
        _add_strips(network.fields[: len(layer.inputs), row], layer.units)
        fields = network.fields[0, row]
        if index + 1 < len(network.table):
            outputs = layer_of(network, index + 1).inputs[:, row]
            _activate(fields, layer.units, network.is_sigmoid, outputs)
        else:
            batch.losses[row], batch.hits[row] = cross_entropy(
                fields, layer.units, batch.y[batch.rows[row]], 1 / size, layer.slopes[row]
            )


@subroutine
def _multiply_panels(left: View, right: View, out: View) -> None:
    """`out = left @ right`, where the last two are (rows, panels)."""
    for k in range(0, len(right), _BLOCK_DEPTH):
        for panel in range(right.shape[1]):
            multiply(left[:, k:], right[k : k + _BLOCK_DEPTH, panel], out[:, panel], k > 0)


@jit
def _backward(
    layer: Layer, strip: int, rows: tuple[int, int], input_slopes: View, is_sigmoid: int
) -> None:
    """Carry the slopes back to some rows of a strip's inputs, and through their activation."""
    first, end = rows
    values, weights = panels(layer.inputs)[strip, first:end], panels(layer.state)[0, strip]
    slopes = panels(input_slopes)[first:end, strip * values.shape[1] :]
    _multiply_panels(layer.slopes[first:], weights[: layer.units], slopes)
    for row in range(len(values)):
        for panel in range(values.shape[1]):
            value, slope = values[row, panel], slopes[row, panel]
            slopes[row, panel] = (
                slope * (value * (1 - value)) if is_sigmoid else where(value <= 0, 0, slope)
            )


@jit
def _update(
    layer: Layer,
    strip: int,
    size: int,
    unit: int,
    piece: tuple[int, int],
    rule: View,
    gradient: View,
) -> None:
    """Update the weights of one block of units, from some of a strip's panels."""
    (left, right), width = piece, lanes(gradient, PANEL_REGISTERS)
    units = min(len(gradient), layer.units - unit)
    inputs = panels(layer.inputs)[strip, :size, left:right]
    _multiply_panels(layer.slopes[:, unit:].T, inputs, panels(gradient)[: tileable(units)])
    state = layer.state[:, strip, unit : unit + units, left * width : right * width]
    if len(rule) == 3:
        optimizers.sgd(state, gradient, rule)
    else:
        optimizers.adam(state, gradient, rule)


@jit
def _forward_pass(team: Team, network: Network, batch: _Examples) -> None:
    size = len(batch.rows)
    blocks, inputs = _row_blocks(size, team), layer_of(network, 0).inputs
    while claim(team, len(inputs) * blocks):
        strip, (first, end) = (
            task_of(team) // blocks,
            _rows_of(task_of(team) % blocks, blocks, size),
        )
        columns = batch.x[:, strip * inputs.shape[2] :][:, : inputs.shape[2]]
        gather_rows(columns, batch.rows[first:end], inputs[strip, first:])

    for index in range(len(network.table)):
        layer = layer_of(network, index)
        parts = ceil_div(layer.units, _BLOCK_UNITS)
        while claim(team, len(layer.inputs) * blocks * parts):
            task = task_of(team)
            strip, rows = task // parts // blocks, _rows_of(task // parts % blocks, blocks, size)
            _forward(layer, strip, rows, task % parts * _BLOCK_UNITS, network.fields)
        while claim(team, blocks):
            first, end = _rows_of(task_of(team), blocks, size)
            _finish_rows(network, index, batch, first, end)


@jit
def _backward_pass(team: Team, network: Network, size: int, rule: View, gradient: View) -> None:
    blocks = _row_blocks(size, team)
    for index in range(len(network.table) - 1, -1, -1):
        layer = layer_of(network, index)
        strips, _, width = panels(layer.inputs).shape
        while index > 0 and claim(team, strips * blocks):
            strip, rows = task_of(team) // blocks, _rows_of(task_of(team) % blocks, blocks, size)
            _backward(layer, strip, rows, layer_of(network, index - 1).slopes, network.is_sigmoid)
        parts = ceil_div(layer.units, len(gradient))
        pieces = min(width, ceil_div(team.size, strips * parts))  # only for idle threads
        while claim(team, strips * parts * pieces):
            task, piece = task_of(team) // pieces, share_of(width, task_of(team) % pieces, pieces)
            _update(layer, task // parts, size, task % parts * len(gradient), piece, rule, gradient)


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
        _forward_pass(team, network, batch)
        _backward_pass(team, network, end - start, rules[step], gradient)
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
    pieces = [pair for which, group in enumerate(state) for pair in pairs(network, which, group)]
    tensors, packed = zip(*pieces, strict=True)
    torch._foreach_copy_(packed, tensors)
    data = _Examples(x, y, rows, x.new_empty(len(rows)), x.new_empty(len(rows), dtype=torch.uint8))
    gradient = Scratch(x.dtype, (_UPDATED_UNITS, widest_strip(network)), skew=0)
    members = team_size(4 * (most_rows + 8) * network.state.shape[1])
    launch_team(_take_steps, members, network, data, sizes, rules, gradient)
    torch._foreach_copy_(tensors, packed)
    return data.losses, data.hits
