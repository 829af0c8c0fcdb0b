"""Forward pass, loss, backward pass and update, for many batches in one launch.

A wide layer's inputs are cut into strips, and a thread has the same strips in every phase. Their
weights and inputs then stay in its cache: passing them between cores takes as long as the products.
The strips follow from the shape alone, so results do not depend on the threads.
"""

import math
from typing import Any, NamedTuple

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.copy import gather_rows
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
from mlfast.kernels.cpu.mlp.activations import activate
from mlfast.kernels.cpu.mlp.layout import UPDATED_UNITS, Layer, Network, layer_of
from mlfast.kernels.cpu.mlp.loss import column_numbers, cross_entropy, summed_loss
from mlfast.kernels.cpu.mlp.recipe import RULE_FIELDS, SOFTMAX, Batches, Outcome, Recipe, Rule
from mlfast.kernels.cpu.simd import lanes, where
from mlfast.kernels.cpu.team import Team, claim, join, share_of, task_of
from mlfast.kernels.cpu.threads import launch_team
from mlfast.kernels.cpu.view import View, vectors

_BLOCK_ROWS = 64  # with a block of units' weights, their inputs stay in L2
_BLOCK_UNITS = 48  # whole vectors at any width, and whole tiles of both kinds
_BLOCK_DEPTH = 128  # each row of a wide matrix is on a page of its own, and the TLB is small
_CLIP_MARGIN = 1e-6  # on the norm, as in `torch.nn.utils.clip_grad_norm_`


class _Step(NamedTuple):
    """One batch, with the places of its results."""

    number: int
    recipe: Recipe
    rule: Rule
    seed: tuple[int, int]
    data: Batches
    rows: View
    losses: View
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


@subroutine
def _finish_rows(network: Network, index: int, step: _Step, first: int, end: int) -> None:
    """Turn a layer's fields into the next one's inputs, or into losses and their slopes."""
    layer, data, layers = layer_of(network, index), step.data, len(network.table)
    outputs = layer_of(network, min(index + 1, layers - 1)).inputs
    for row in range(first, min(end, len(step.rows))):
        if len(layer.inputs) > 1 or index + 1 == layers:
            _add_strips(network.fields[: len(layer.inputs), row], layer.units)
        fields = network.fields[0, row]
        if index + 1 < layers:
            noise = step.seed, row, step.number * layers + index
            activate(
                fields, layer.units, step.recipe, noise, outputs[:, row], layer.derivatives[row]
            )
            continue
        targets, weight = data.y[step.rows[row]], data.weights[step.rows[row]]
        scale, slopes = step.rule.scale * weight, layer.slopes[row]
        if step.recipe.loss == SOFTMAX:
            loss, is_hit = cross_entropy(fields, layer.units, int(targets[0]), scale, slopes)
        else:
            loss, is_hit = summed_loss(step.recipe.loss, fields, targets, scale, slopes), False
        step.losses[row], step.hits[row] = weight * loss, weight if is_hit else 0


@subroutine
def _multiply_panels(left: View, right: View, out: View) -> None:
    """`out = left @ right`, where the last two are (rows, panels)."""
    for k in range(0, len(right), _BLOCK_DEPTH):
        for panel in range(right.shape[1]):
            multiply(left[:, k:], right[k : k + _BLOCK_DEPTH, panel], out[:, panel], k > 0)


@jit
def _backward(layer: Layer, strip: int, rows: tuple[int, int], below: Layer) -> None:
    """Carry the slopes back to some rows of a strip's inputs, and through their activation."""
    (first, end), weights = rows, panels(layer.state)[0, strip]
    left, right = strip * weights.shape[1], (strip + 1) * weights.shape[1]
    slopes = panels(below.slopes)[first:end, left:right]
    derivatives = panels(below.derivatives)[first:end, left:right]
    _multiply_panels(layer.slopes[first:], weights[: layer.units], slopes)
    for row in range(len(slopes)):
        for panel in range(slopes.shape[1]):
            slopes[row, panel] *= derivatives[row, panel]


@jit
def _blocks_in_strip(layer: Layer) -> int:
    return ceil_div(layer.units, UPDATED_UNITS)


@jit
def _place_of(layer: Layer, block: int) -> tuple[int, int]:
    """A block's strip, and its first unit."""
    return block // _blocks_in_strip(layer), block % _blocks_in_strip(layer) * UPDATED_UNITS


@jit
def _state_of(layer: Layer, block: int) -> View:
    strip, unit = _place_of(layer, block)
    return layer.state[:, strip, unit : min(unit + UPDATED_UNITS, layer.units)]


@jit
def _follow_gradient(
    layer: Layer, block: int, piece: tuple[int, int], step: _Step, gradient: View
) -> None:
    """Update some panels of a block of weights or, under clipping, keep their gradient."""
    (strip, unit), (left, right) = _place_of(layer, block), piece
    width = lanes(gradient, PANEL_REGISTERS)
    state = _state_of(layer, block)[:, :, left * width : right * width]
    inputs = panels(layer.inputs)[strip, : len(step.rows), left:right]
    _multiply_panels(layer.slopes[:, unit:].T, inputs, panels(gradient)[: tileable(state.shape[1])])
    if step.rule.penalty != 0:
        bias = layer.width - strip * layer.inputs.shape[2]
        layer.squares[block, 0] = optimizers.add_penalty(
            state[0], gradient, step.rule.penalty, bias
        )
    if step.recipe.clip_norm < math.inf:
        layer.squares[block, 1] = optimizers.keep(gradient, state[3])
    else:
        optimizers.update(state, gradient, step.recipe.method, step.rule, 1.0)


@jit
def _forward_pass(team: Team, network: Network, step: _Step) -> None:
    size = len(step.rows)
    blocks, inputs = _row_blocks(size, team), layer_of(network, 0).inputs
    while claim(team, len(inputs) * blocks):
        strip, (first, end) = (
            task_of(team) // blocks,
            _rows_of(task_of(team) % blocks, blocks, size),
        )
        columns = step.data.x[:, strip * inputs.shape[2] :][:, : inputs.shape[2]]
        gather_rows(columns, step.rows[first:end], inputs[strip, first:])

    for index in range(len(network.table)):
        layer = layer_of(network, index)
        parts = ceil_div(layer.units, _BLOCK_UNITS)
        while claim(team, len(layer.inputs) * blocks * parts):
            task = task_of(team)
            strip, rows = task // parts // blocks, _rows_of(task // parts % blocks, blocks, size)
            _forward(layer, strip, rows, task % parts * _BLOCK_UNITS, network.fields)
        while claim(team, blocks):
            first, end = _rows_of(task_of(team), blocks, size)
            _finish_rows(network, index, step, first, end)


@jit
def _needs_sums(step: _Step) -> bool:
    return step.rule.penalty != 0 or step.recipe.clip_norm < math.inf


@jit
def _backward_pass(team: Team, network: Network, step: _Step, gradient: View) -> None:
    size = len(step.rows)
    blocks = _row_blocks(size, team)
    for index in range(len(network.table) - 1, -1, -1):
        layer = layer_of(network, index)
        strips, _, width = panels(layer.inputs).shape
        while index > 0 and claim(team, strips * blocks):
            strip, rows = task_of(team) // blocks, _rows_of(task_of(team) % blocks, blocks, size)
            _backward(layer, strip, rows, layer_of(network, index - 1))
        # Blocks are cut only for idle threads, and never where that would change a sum's rounding.
        count = strips * _blocks_in_strip(layer)
        pieces = 1 if _needs_sums(step) else min(width, ceil_div(team.size, count))
        while claim(team, count * pieces):
            block, piece = task_of(team) // pieces, share_of(width, task_of(team) % pieces, pieces)
            _follow_gradient(layer, block, piece, step, gradient)


@jit
def _add_up_squares(team: Team, network: Network, step: _Step, squares: View) -> None:
    while claim(team, 1):
        of_weights = of_gradient = 0.0
        for block in range(len(network.squares)):
            of_weights += network.squares[block, 0]
            of_gradient += network.squares[block, 1]
        factor = step.recipe.clip_norm / (math.sqrt(of_gradient) + _CLIP_MARGIN)
        squares[step.number], network.clipping[0] = of_weights, 1.0 if factor > 1 else factor


@jit
def _follow_clipped_gradient(team: Team, network: Network, step: _Step) -> None:
    for index in range(len(network.table)):
        layer = layer_of(network, index)
        while claim(team, len(layer.inputs) * _blocks_in_strip(layer)):
            state = _state_of(layer, task_of(team))
            optimizers.update(state, state[3], step.recipe.method, step.rule, network.clipping[0])


@jit
def _take_steps(
    member: int,
    team: Team,
    network: Network,
    recipe: Recipe,
    data: Batches,
    rules: View,
    seed: tuple[int, int],
    outcome: Outcome,
    gradient: View,
) -> None:
    join(team, member)
    start = 0
    for number in range(len(data.sizes)):
        end = start + data.sizes[number]
        rule = Rule(*tuple(rules[number, field] for field in range(RULE_FIELDS)))
        losses, hits = outcome.losses[start:], outcome.hits[start:]
        step = _Step(number, recipe, rule, seed, data, data.rows[start:end], losses, hits)
        _forward_pass(team, network, step)
        _backward_pass(team, network, step, gradient)
        if _needs_sums(step):
            _add_up_squares(team, network, step, outcome.squares)
        if recipe.clip_norm < math.inf:
            _follow_clipped_gradient(team, network, step)
        start = end


def take_steps(members: int, *arguments: Any) -> None:
    """Launch a team of this size. `arguments` are the kernel's, from `network` on."""
    launch_team(_take_steps, members, *arguments)
