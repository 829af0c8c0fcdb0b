"""One step of gradient ascent on an RBM's likelihood, which also keeps its packed weights current.

The gradient is Σ rate · v hᵀ over the data, at positive rates, and the chains, at negative ones.
That is a sum of rows over the units that are on, just as a field is, with the roles exchanged: here
a visible unit is the chain, and the rows that it is on in are the senders.
"""

from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.functions import sigmoid
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.rbm.fields import (
    GROUP,
    Connections,
    State,
    add_inputs,
    block_size,
    load_state,
    reset_fields,
    state_scratch,
)
from mlfast.kernels.cpu.replay import replayed, temporary
from mlfast.kernels.cpu.simd import broadcast, sum_lanes, where
from mlfast.kernels.cpu.threads import Scratch, launch
from mlfast.kernels.cpu.view import View, vectors

_NEVER_ON = -60  # such a field's mean would put denormals, which are slow, into the weights


class Model(NamedTuple):
    """An RBM's parameters during training."""

    weight: View
    visible_bias: View
    hidden_bias: View
    # As `run_chains` takes them.
    to_visible: View
    padded_visible_bias: View
    to_hidden: View
    padded_hidden_bias: View
    # For momentum, laid out like the three before.
    visible_velocity: View
    weight_velocity: View
    hidden_velocity: View
    settings: View  # learning rate, momentum, weight decay


@jit
def _weighted_means(
    task: int, rows: View, rates: View, model: Model, means: View, state: State
) -> None:
    """`means[group, row]` = the row's rate times its hidden units' means."""
    first = task * len(state.values)
    block, inputs = (
        rows[first : first + len(state.values)],
        Connections(model.to_hidden, model.padded_hidden_bias),
    )
    load_state(block, state, True)
    for group in range(len(means)):
        fields = vectors(means, GROUP)[group, first : first + len(block), 0]
        reset_fields(inputs, group, fields)
        add_inputs(state, False, inputs, group, fields)
        for row in range(len(fields)):
            mean = where(fields[row] < _NEVER_ON, 0, sigmoid(fields[row]))
            fields[row] = rates[first + row] * mean


@jit
def _step_bias(
    bias: View, padded: View, velocity: View, unit: int, slope: float, settings: View
) -> None:
    velocity[unit] = settings[1] * velocity[unit] + slope
    padded[unit] = bias[unit] = bias[unit] + settings[0] * velocity[unit]


@jit
def _step_hidden_bias(group: int, model: Model, means: View) -> None:
    total = broadcast(0, vectors(means, GROUP))
    for row in range(means.shape[1]):
        total += vectors(means, GROUP)[group, row, 0]
    for lane in range(min(GROUP, len(model.hidden_bias) - group * GROUP)):
        _step_bias(
            model.hidden_bias,
            model.padded_hidden_bias,
            model.hidden_velocity,
            group * GROUP + lane,
            total[lane],
            model.settings,
        )


@jit
def _step_group(
    task: int, rows: View, rates: View, model: Model, means: View, state: State, slopes: View
) -> None:
    """Update the weights and biases of 64 visible units."""
    first, (lr, momentum, decay) = task * GROUP, tuple(model.settings[i] for i in range(3))
    units = rows[:, first : first + GROUP].T
    load_state(units, state, True)
    for unit in range(len(units)):
        total = broadcast(0, vectors(rates))
        for index in range(len(vectors(rates))):
            total += vectors(state.values)[unit, index] * vectors(rates)[index]
        _step_bias(
            model.visible_bias,
            model.padded_visible_bias,
            model.visible_velocity,
            first + unit,
            sum_lanes(total),
            model.settings,
        )

    gradient = vectors(slopes, GROUP)[: len(units), 0]
    for group in range(len(means)):
        weights = vectors(model.to_hidden, GROUP)[group, first:, 0]
        velocities = vectors(model.weight_velocity, GROUP)[group, first:, 0]
        for unit in range(len(units)):
            gradient[unit] = -decay * weights[unit]
            if momentum != 0:
                gradient[unit] += momentum * velocities[unit]
        add_inputs(state, False, Connections(means, rates), group, gradient)
        for unit in range(len(units)):
            if momentum != 0:
                velocities[unit] = gradient[unit]
            weights[unit] += lr * gradient[unit]
        updated = model.to_hidden[
            group, first : first + GROUP, : len(model.hidden_bias) - group * GROUP
        ]
        copy(updated, model.weight[first:, group * GROUP :])
        copy(updated.T, model.to_visible[task, group * GROUP :])
    for group in range(task, len(means), len(model.to_visible)):
        _step_hidden_bias(group, model, means)


@replayed
def update(rows: Tensor, rates: Tensor, *parameters: Tensor) -> None:
    """Take one step. `rates` has one for each of `rows`, padded with 0 to whole groups."""
    model, (count, n_visible), dtype = Model(*parameters), rows.shape, rows.dtype
    means, block = temporary(rows, len(model.to_hidden), count, GROUP), block_size(count)
    state, size = state_scratch(dtype, block, n_visible), model.weight.numel()
    launch(
        _weighted_means,
        rows,
        rates,
        model,
        means,
        state,
        tasks=ceil_div(count, block),
        cost=block * size,
    )
    state, slopes = (
        state_scratch(dtype, GROUP, round_up(count, GROUP)),
        Scratch(dtype, (GROUP, GROUP)),
    )
    tasks = len(model.to_visible)
    launch(
        _step_group,
        rows,
        rates,
        model,
        means,
        state,
        slopes,
        tasks=tasks,
        cost=count * size // tasks,
    )
