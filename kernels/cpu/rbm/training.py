"""Contrastive divergence, plain or persistent, for many batches in one launch.

A step has two phases. The first runs the chains and finds every row's hidden means, by blocks of
rows. The second updates the weights, by groups of visible units.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import Constant, jit, subroutine
from mlfast.kernels.cpu.copy import gather_rows
from mlfast.kernels.cpu.epilogue import absent
from mlfast.kernels.cpu.functions import sigmoid
from mlfast.kernels.cpu.maps import copy_images
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.rbm.fields import (
    GROUP,
    MOST_CHAINS,
    State,
    connections,
    load_state,
    padded_bias,
    state_scratch,
    unpack,
)
from mlfast.kernels.cpu.rbm.gibbs import (
    Block,
    Chains,
    Layer,
    Settings,
    gibbs_step,
    make_layer,
    step_kind,
    update_fields,
)
from mlfast.kernels.cpu.rbm.update import Model, Rows, update_group
from mlfast.kernels.cpu.simd import lanes, where
from mlfast.kernels.cpu.team import Team, claim, join, share_of, task_of
from mlfast.kernels.cpu.threads import launch_team, team_size, zeros
from mlfast.kernels.cpu.view import View, vectors

_NEVER_ON = -60  # such a field's mean would put denormals, which are slow, into the weights


class _Data(NamedTuple):
    visible: View
    rows: View  # the batches, end to end
    weights: View  # one for each of `rows`


class _Sampler(NamedTuple):
    visible: Layer
    hidden: Layer
    chains: Chains
    steps: int
    persistent: int  # how many chains persist, or 0 if each row starts one
    keeps_bits: int


@subroutine
def _sum_fields(sampler: _Sampler, size: int, is_binary: bool, half_step: int) -> None:
    for group in range(len(sampler.hidden.fields)):
        update_fields(sampler.visible.state, is_binary, sampler.hidden, group, size, half_step)


@subroutine
def _store_means(hidden: Layer, rows: Rows, first: int, size: int) -> None:
    """Those of the units that only fill up a group stay 0."""
    fields = hidden.fields
    for group in range(len(fields)):
        used = ceil_div(min(GROUP, hidden.out.shape[1] - group * GROUP), lanes(fields))
        for row in range(size):
            field, mean = vectors(fields)[group, row], vectors(rows.means)[group, first + row]
            for index in range(used):
                chance = where(field[index] < _NEVER_ON, 0, sigmoid(field[index]))
                mean[index] = rows.rates[first + row] * chance


@jit
def _load_data(
    batch: _Data, first: int, end: int, rows: Rows, offset: int, sampler: _Sampler
) -> None:
    gather_rows(batch.visible, batch.rows[first:end], rows.visible[offset + first :])
    for row in range(first, end):
        rows.rates[offset + row] = batch.weights[row] / len(batch.rows)
    load_state(
        rows.visible[offset + first : offset + end, : batch.visible.shape[1]],
        sampler.visible.state,
        True,
    )


@jit
def _sample_block(
    kind: Constant, block: int, blocks: int, batch: _Data, sampler: _Sampler, rows: Rows
) -> None:
    """Fill one block of the data's `rows`, and one of the chains'."""
    size, visible, hidden = len(batch.rows), sampler.visible, sampler.hidden
    count = len(rows.visible) - size
    first, end = share_of(size, block, blocks)
    _load_data(batch, first, end, rows, count, sampler)
    if sampler.persistent:
        _sum_fields(sampler, end - first, False, 0)
        _store_means(hidden, rows, count + first, end - first)
        first, end = share_of(count, block, blocks)
        load_state(visible.out[first:end], visible.state, True)
        total = 0.0
        for row in range(size):
            total += batch.weights[row]
        for chain in range(first, end):
            rows.rates[chain] = -total / (size * count)
    else:
        for chain in range(first, end):
            rows.rates[chain] = -rows.rates[count + chain]

    for step in range(sampler.steps):
        is_last = step == sampler.steps - 1
        gibbs_step(
            kind, visible, hidden, sampler.chains, Block(first, end - first, 0), step, is_last
        )
        if step == 0 and not sampler.persistent:  # the fields are still the data's
            _store_means(hidden, rows, count + first, end - first)
    _sum_fields(sampler, end - first, sampler.keeps_bits != 0, 2 * sampler.steps)
    _store_means(hidden, rows, first, end - first)


@jit
def _train(
    member: int,
    team: Team,
    kind: Constant,
    data: _Data,
    sizes: View,
    seeds: View,
    sampler: _Sampler,
    model: Model,
    room: Rows,
    by_unit: State,
) -> None:
    join(team, member)
    start, (visible, hidden, chains, steps, persistent, keeps_bits) = 0, sampler
    for step in range(len(sizes)):
        size = sizes[step]
        batch = _Data(data.visible, data.rows[start : start + size], data.weights[start:])
        seeded = Chains(chains.start, chains.clamp, chains.beta, seeds[step], chains.n_states)
        sampler = _Sampler(visible, hidden, seeded, steps, persistent, keeps_bits)
        rows = Rows(room.visible[: size + (persistent or size)], room.rates, room.means)
        blocks = round_up(ceil_div(max(size, persistent), hidden.fields.shape[1]), team.size)
        while claim(team, blocks):
            _sample_block(kind, task_of(team), blocks, batch, sampler, rows)
        while claim(team, len(model.to_visible.weight)):
            update_group(task_of(team), model, rows, by_unit)
        start += size


def _copy(source: Tensor, out: Tensor) -> None:
    """Of vectors or matrices."""
    copy_images(*(x[(None,) * (4 - x.ndim)] for x in (source, out)))


def train(
    settings: Settings,
    size: int,
    data: Tensor,
    rows: Tensor,
    weights: Tensor,
    sizes: Tensor,
    seeds: Tensor,
    rule: Tensor,
    chains: Tensor | None,
    weight: Tensor,
    visible_bias: Tensor,
    hidden_bias: Tensor,
    *velocities: Tensor,
) -> None:
    """Take a step for each batch of at most `size`. It updates the arguments from `chains` on."""
    dtype, persistent = weight.dtype, 0 if chains is None else len(chains)
    to_visible = connections(weight.T, padded_bias(visible_bias))
    to_hidden = connections(weight, padded_bias(hidden_bias))
    visible_velocity, hidden_velocity = (zeros(dtype, len(x.bias)) for x in (to_visible, to_hidden))
    count, groups = size + (persistent or size), len(to_hidden.weight)
    room = Rows(
        zeros(dtype, count, len(to_visible.bias)),
        zeros(dtype, count),
        zeros(dtype, groups, count, GROUP),
    )
    states = room.visible[:, : len(weight)]

    # The caller's tensors, each beside the padded one that stands for it meanwhile.
    moved = [] if chains is None else [(chains, states[:persistent])]
    velocity = to_hidden._replace(bias=hidden_velocity)  # its weight goes unused
    if velocities:
        velocity = connections(velocities[0], hidden_velocity)
        moved += zip(velocities[1:], (visible_velocity, hidden_velocity), strict=True)
    for own, padded in moved:
        _copy(own, padded[: len(own)])

    members = team_size(weight.numel() * (8 + count * (1 + settings.steps)) // 4)
    block = min(MOST_CHAINS, ceil_div(max(size, persistent), members))
    sampler = _Sampler(
        make_layer(to_visible, block, states),
        make_layer(to_hidden, block, weight[:0]),
        Chains(states, absent(torch.uint8, 2), absent(dtype, 1), seeds[0], settings.n_states),
        settings.steps,
        persistent,
        settings.units == "bernoulli" and settings.steps > 0,
    )
    launch_team(
        _train,
        members,
        step_kind(settings.units, is_clamped=False),
        _Data(data, rows, weights),
        sizes,
        seeds,
        sampler,
        Model(to_visible, to_hidden, velocity, visible_velocity, rule),
        room,
        state_scratch(dtype, GROUP, count),
    )

    for own, padded in (*moved, (visible_bias, to_visible.bias), (hidden_bias, to_hidden.bias)):
        _copy(padded[: len(own)], own)
    unpack(to_hidden.weight, weight)
    if velocities:
        unpack(velocity.weight, velocities[0])
