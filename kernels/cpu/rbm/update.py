"""One step of gradient ascent on an RBM's packed weights.

The gradient is Σ rate · v hᵀ over the data, at positive rates, and the chains, at negative ones.
That is a sum of rows over the units that are on, just as a field is, with the roles exchanged: here
a visible unit is the chain, and the rows that it is on in are the senders.
"""

from typing import NamedTuple

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.rbm.fields import GROUP, Connections, State, add_rows, load_state, rows_of
from mlfast.kernels.cpu.simd import Vector, broadcast
from mlfast.kernels.cpu.view import View, prefetch, vectors

_LOOK_AHEAD = 4  # units


class Model(NamedTuple):
    """An RBM during training. The weights are kept in both directions."""

    to_visible: Connections
    to_hidden: Connections
    velocity: Connections  # laid out like `to_hidden`
    visible_velocity: View
    rule: View  # learning rate, momentum, weight decay


class Rows(NamedTuple):
    """The chains' states and then the data."""

    visible: View  # (rows, padded units)
    rates: View
    means: View  # (groups, rows, 64): the hidden units' means, times the rate


@jit
def _step_bias(bias: View, velocity: View, group: int, slope: Vector, rule: View) -> None:
    step = vectors(velocity, GROUP)[group] = rule[1] * vectors(velocity, GROUP)[group] + slope
    vectors(bias, GROUP)[group] += rule[0] * step


@jit
def _step_biases(task: int, model: Model, rows: Rows) -> None:
    total = broadcast(0, vectors(rows.visible, GROUP))
    for row in range(len(rows.visible)):
        total += rows.rates[row] * vectors(rows.visible, GROUP)[row, task]
    _step_bias(model.to_visible.bias, model.visible_velocity, task, total, model.rule)
    for group in range(task, len(rows.means), len(model.to_visible.weight)):
        total = broadcast(0, total)
        for row in range(len(rows.visible)):
            total += vectors(rows.means, GROUP)[group, row, 0]
        _step_bias(model.to_hidden.bias, model.velocity.bias, group, total, model.rule)


@jit
def update_group(task: int, model: Model, rows: Rows, state: State) -> None:
    """Update the weights and biases of 64 visible units, and a share of the hidden biases."""
    _step_biases(task, model, rows)
    first, (lr, momentum, decay) = task * GROUP, tuple(model.rule[i] for i in range(3))
    n_visible, n_hidden = model.to_hidden.weight.shape[1], model.to_visible.weight.shape[1]
    units = rows.visible[:, first : min(first + GROUP, n_visible)].T
    load_state(units, state, True)

    for group in range(len(rows.means)):
        weights = rows_of(model.to_hidden.weight, group, first)
        velocities = rows_of(model.velocity.weight, group, first)
        for unit in range(len(units)):
            prefetch(weights[unit + _LOOK_AHEAD :])
            slope = broadcast(0, weights)
            for word in range(state.active.shape[1]):
                means, values = rows_of(rows.means, group, word * GROUP), state.values[unit]
                slope = add_rows(slope, means, state.active[unit, word], values[word * GROUP :])
            slope -= decay * weights[unit]
            if momentum != 0:
                slope = velocities[unit] = slope + momentum * velocities[unit]
            weights[unit] += lr * slope
            prefetch(rows_of(model.to_visible.weight, task, group * GROUP + unit))
        updated = model.to_hidden.weight[group, first : first + GROUP, : n_hidden - group * GROUP]
        copy(updated.T, model.to_visible.weight[task, group * GROUP :])
