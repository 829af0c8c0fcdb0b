"""Block Gibbs sampling. A task runs a block of chains through all steps.

Binary units are kept as bits. Far fewer of them flip in a step than are on, so the fields that they
feed are kept, and corrected for the flips. Those are summed afresh every few steps, before rounding
errors can build up. Other visible layers are kept as values, and always summed afresh.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import Constant, jit, specialized, subroutine
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.random import draw_noise
from mlfast.kernels.cpu.rbm import units
from mlfast.kernels.cpu.rbm.fields import (
    GROUP,
    Connections,
    State,
    add_inputs,
    block_size,
    connections,
    load_state,
    mark_senders,
    padded_bias,
    reset_fields,
    state_scratch,
)
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import Vector, broadcast, from_bits, halves, to_bits, where
from mlfast.kernels.cpu.threads import BETWEEN_SIGNALS, launch
from mlfast.kernels.cpu.view import View, vectors
from mlfast.kernels.gibbs_noise import DRAW

REFRESH_STEPS = 16  # a field then has about twice the rounding error of a fresh sum
_DRAWS, _HALF_DRAW = GROUP // DRAW, DRAW // 2
# Positions in `_STEPS`.
_AS_BITS = 0
_AS_VALUES = {"bernoulli": 1, "gaussian": 2, "potts": 3}


class Settings(NamedTuple):
    """What a run does."""

    steps: int
    units: str
    n_states: int  # 1 unless the units are Potts


class Layer(NamedTuple):
    """What a task keeps of one layer, and where its last state goes."""

    inputs: Connections
    fields: View  # (groups, chains, 64)
    state: State
    out: View  # (chains, units)


class Chains(NamedTuple):
    """What all tasks share."""

    start: View  # (chains, visible units)
    clamp: View  # the same, of bytes; no rows if no unit is clamped
    beta: View  # (chains,); none if all are 1
    seed: View
    n_states: int


class Block(NamedTuple):
    """The chains of one task."""

    first: int
    size: int
    first_step: int  # of this launch


@jit
def _sums_afresh(half_step: int) -> bool:
    # Half-step 2 cannot build on half-step 0, whose visible units need not have been binary.
    return half_step // 2 % REFRESH_STEPS == 0 or half_step == 2


@jit
def _beta(chains: Chains, chain: int) -> float:
    return chains.beta[chain] if len(chains.beta) > 0 else 1.0


@subroutine
def update_fields(
    senders: State, is_binary: bool, layer: Layer, group: int, size: int, half_step: int
) -> None:
    """Bring one group of the fields of `layer` up to date with `senders`."""
    fields = vectors(layer.fields, GROUP)[group, :size, 0]
    if _sums_afresh(half_step) or not is_binary:
        reset_fields(layer.inputs, group, fields)
    if is_binary:  # two calls, so that the test is folded out of the inner loop
        add_inputs(senders, True, layer.inputs, group, fields)
    else:
        add_inputs(senders, False, layer.inputs, group, fields)


@subroutine
def _sample_bits(
    senders: State, is_binary: bool, layer: Layer, chains: Chains, block: Block, half_step: int
) -> None:
    seed, state, fields = (
        (chains.seed[0], chains.seed[1]),
        layer.state,
        vectors(layer.fields, _HALF_DRAW),
    )
    sends_all = _sums_afresh(half_step + 1)
    for group in range(len(fields)):
        update_fields(senders, is_binary, layer, group, block.size, half_step)
        present = min(GROUP, layer.out.shape[1] - group * GROUP)
        for chain in range(block.size):
            active, beta = 0, _beta(chains, block.first + chain)
            for draw in range(ceil_div(present, DRAW)):
                noise = draw_noise(seed, block.first + chain, half_step, _DRAWS * group + draw)
                for half in unrolled(2):  # a whole draw would not fit in AVX2's registers
                    unit = DRAW * draw + _HALF_DRAW * half
                    if unit < present:
                        field = beta * fields[group, chain, 2 * draw + half]
                        active |= to_bits(units.is_on(field, halves(noise)[half])) << unit
            state.unsent[chain, group] = (
                active if sends_all else active ^ state.active[chain, group]
            )
            state.active[chain, group] = active


@subroutine
def _store_bits(state: State, out: View) -> None:
    values = vectors(state.values, GROUP)
    for chain in range(len(out)):
        for group in range(values.shape[1]):
            values[chain, group] = where(
                from_bits(state.active[chain, group]), broadcast(1, values), 0
            )
    copy(state.values[: len(out), : out.shape[1]], out)


@jit
def _step_on_bits(
    visible: Layer, hidden: Layer, chains: Chains, block: Block, step: int, is_last: bool
) -> None:
    _sample_bits(visible.state, step > block.first_step, hidden, chains, block, 2 * step)
    _sample_bits(hidden.state, True, visible, chains, block, 2 * step + 1)
    if is_last:
        _store_bits(visible.state, visible.out[block.first :][: block.size])


def _step_on_values(sample: Callable[[Vector, float, Vector], Vector]) -> Callable[..., None]:
    @jit
    def step_on_values(
        visible: Layer, hidden: Layer, chains: Chains, block: Block, step: int, is_last: bool
    ) -> None:
        _sample_bits(visible.state, False, hidden, chains, block, 2 * step)
        seed, values, count = (
            (chains.seed[0], chains.seed[1]),
            visible.state.values,
            chains.start.shape[1],
        )
        for group in range(len(visible.fields)):
            update_fields(hidden.state, True, visible, group, block.size, 2 * step + 1)
            for chain in range(block.size):
                for draw in range(_DRAWS * group, _DRAWS * (group + 1)):
                    noise = draw_noise(seed, block.first + chain, 2 * step + 1, draw)
                    field = vectors(visible.fields, DRAW)[group, chain, draw % _DRAWS]
                    vectors(values, DRAW)[chain, draw] = sample(
                        field, _beta(chains, block.first + chain), noise
                    )
        for chain in range(block.size):
            if chains.n_states > 1:
                units.choose_states(values[chain, :count], chains.n_states)
            for unit in range(count if len(chains.clamp) > 0 else 0):
                if chains.clamp[block.first + chain, unit]:
                    values[chain, unit] = chains.start[block.first + chain, unit]
        mark_senders(visible.state, block.size, count, True)
        if is_last:
            copy(values[: block.size, :count], visible.out[block.first :])

    return step_on_values


_STEPS = (_step_on_bits, *map(_step_on_values, (units.bernoulli, units.gaussian, units.potts)))
gibbs_step = specialized(_STEPS.__getitem__)


def step_kind(units: str, is_clamped: bool) -> Constant:
    """The first argument of `gibbs_step`."""
    return Constant(_AS_BITS if units == "bernoulli" and not is_clamped else _AS_VALUES[units])


def make_layer(inputs: Connections, block: int, out: Tensor) -> Layer:
    """Room for blocks of this many chains."""
    units = len(inputs.bias)
    fields = Scratch(out.dtype, (units // GROUP, block, GROUP))
    return Layer(inputs, fields, state_scratch(out.dtype, block, units), out)


@jit
def _run_chains(
    task: int,
    kind: Constant,
    chains: Chains,
    visible: Layer,
    hidden: Layer,
    first_step: int,
    end_step: int,
) -> None:
    size = visible.fields.shape[1]
    start = chains.start[task * size : (task + 1) * size]
    block = Block(task * size, len(start), first_step)
    load_state(start, visible.state, True)
    for step in range(first_step, end_step):
        gibbs_step(kind, visible, hidden, chains, block, step, step == end_step - 1)
    _store_bits(hidden.state, hidden.out[block.first :][: block.size])


def _run(
    start: Tensor,
    clamp: Tensor | None,
    beta: Tensor | None,
    seed: Tensor,
    settings: Settings,
    visible_out: Tensor,
    hidden_out: Tensor,
    weight: Tensor,
    visible_bias: Tensor,
    hidden_bias: Tensor,
) -> None:
    """Fill the outputs. The biases are padded."""
    count = len(start)
    block = block_size(count)
    visible = make_layer(connections(weight.T, visible_bias), block, visible_out)
    hidden = make_layer(connections(weight, hidden_bias), block, hidden_out)
    kind = step_kind(settings.units, clamp is not None)
    clamp = start.new_empty(0, 0, dtype=torch.uint8) if clamp is None else clamp
    chains = Chains(
        start, clamp, start.new_empty(0) if beta is None else beta, seed, settings.n_states
    )
    step_cost = block * (len(visible_bias) + 100) * (len(hidden_bias) + 100)
    steps_at_once = REFRESH_STEPS * (1 + BETWEEN_SIGNALS // (REFRESH_STEPS * step_cost))
    for first in range(0, settings.steps, steps_at_once):
        end = min(first + steps_at_once, settings.steps)
        launch(
            _run_chains,
            kind,
            chains,
            visible,
            hidden,
            first,
            end,
            tasks=ceil_div(count, block),
            cost=step_cost * (end - first),
        )
        chains = chains._replace(start=visible_out)


def gibbs(
    visible: Tensor,
    weight: Tensor,
    visible_bias: Tensor,
    hidden_bias: Tensor,
    clamp: Tensor | None,
    beta: Tensor | None,
    seed: Tensor,
    settings: Settings,
) -> tuple[Tensor, Tensor]:
    """Run chains from `visible`, (chains, n_visible). Returns the last (visible, hidden)."""
    outputs = temporary(visible, *visible.shape), temporary(visible, len(visible), weight.shape[1])
    mask = None if clamp is None else clamp.view(torch.uint8)
    _run(
        visible,
        mask,
        beta,
        seed,
        settings,
        *outputs,
        weight,
        padded_bias(visible_bias),
        padded_bias(hidden_bias),
    )
    return outputs
