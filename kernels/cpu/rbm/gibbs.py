"""Block Gibbs sampling. A task runs a block of chains through all steps, on one bit per unit.

Far fewer units flip in a step than are on, so each layer's fields are kept and corrected for the
flips. They are summed afresh every few steps, before rounding errors can build up.
"""

from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.functions import exp
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.random import draw_noise
from mlfast.kernels.cpu.rbm.fields import (
    GROUP,
    Connections,
    State,
    add_inputs,
    block_size,
    connections,
    load_state,
    reset_fields,
    state_scratch,
)
from mlfast.kernels.cpu.simd import Vector, broadcast, convert, from_bits, to_bits, where
from mlfast.kernels.cpu.threads import BETWEEN_SIGNALS, Scratch, launch
from mlfast.kernels.cpu.view import View, vectors
from mlfast.kernels.gibbs_noise import DRAW, NOISE_LEVELS

REFRESH_STEPS = 16  # a field then has about twice the rounding error of a fresh sum
_DRAWS = GROUP // DRAW


class _Layer(NamedTuple):
    inputs: Connections
    fields: View  # (groups, chains, 64)
    state: State
    out: View  # (chains, units)


@jit
def _is_on(field: Vector, noise: Vector) -> Vector:
    """u < sigmoid(field), as u e^-field < 1 - u: no division, and both tails keep their digits."""
    level = convert(noise, field)
    return (level + 0.5) * exp(-field) < (NOISE_LEVELS - level) - 0.5


@jit
def _sums_afresh(half_step: int) -> bool:
    # Half-step 2 cannot build on half-step 0, whose visible units need not have been binary.
    return half_step // 2 % REFRESH_STEPS == 0 or half_step == 2


@subroutine
def _sample(
    senders: State,
    layer: _Layer,
    first_chain: int,
    chains: int,
    seed: tuple[int, int],
    half_step: int,
    is_binary: bool,
) -> None:
    is_fresh, is_next_fresh = _sums_afresh(half_step), _sums_afresh(half_step + 1)
    state = layer.state
    for group in range(len(layer.fields)):
        fields = vectors(layer.fields, GROUP)[group, :chains, 0]
        if is_fresh:
            reset_fields(layer.inputs, group, fields)
        if is_binary:  # two calls, so that the test is folded out of the inner loop
            add_inputs(senders, True, layer.inputs, group, fields)
        else:
            add_inputs(senders, False, layer.inputs, group, fields)
        for chain in range(len(fields)):
            active = 0
            for draw in range(_DRAWS):
                noise = draw_noise(seed, first_chain + chain, half_step, _DRAWS * group + draw)
                active |= to_bits(
                    _is_on(vectors(layer.fields, DRAW)[group, chain, draw], noise)
                ) << (DRAW * draw)
            state.unsent[chain, group] = (
                active if is_next_fresh else active ^ state.active[chain, group]
            )
            state.active[chain, group] = active


@subroutine
def _store_state(state: State, out: View) -> None:
    values = vectors(state.values, GROUP)
    for chain in range(len(out)):
        for group in range(values.shape[1]):
            is_on = from_bits(state.active[chain, group])
            values[chain, group] = where(is_on, broadcast(1, values), 0)
    copy(state.values[: len(out), : out.shape[1]], out)


@jit
def _run_chains(
    block: int,
    start: View,
    visible: _Layer,
    hidden: _Layer,
    seed: tuple[int, int],
    first_step: int,
    end_step: int,
) -> None:
    size = visible.fields.shape[1]
    first, end = block * size, min((block + 1) * size, len(start))
    load_state(start[first:end], visible.state, True)
    for step in range(first_step, end_step):
        _sample(visible.state, hidden, first, end - first, seed, 2 * step, step > first_step)
        _sample(hidden.state, visible, first, end - first, seed, 2 * step + 1, True)
    _store_state(visible.state, visible.out[first:end])
    _store_state(hidden.state, hidden.out[first:end])


def gibbs(
    visible: Tensor,
    weight: Tensor,
    visible_bias: Tensor,
    hidden_bias: Tensor,
    steps: int,
    seed: Tensor,
) -> tuple[Tensor, Tensor]:
    """Run `steps` steps from `visible`, (chains, n_visible). Returns the last (visible, hidden)."""
    chains, dtype = len(visible), weight.dtype
    block = block_size(chains)
    visible_layer, hidden_layer = (
        _Layer(
            connections(matrix, bias),
            Scratch(dtype, (ceil_div(len(bias), GROUP), block, GROUP)),
            state_scratch(dtype, block, len(bias)),
            weight.new_empty(chains, len(bias)),
        )
        for matrix, bias in ((weight.T, visible_bias), (weight, hidden_bias))
    )
    step_cost = block * (weight.numel() + 100 * (sum(weight.shape) + GROUP))
    steps_at_once = REFRESH_STEPS * (1 + BETWEEN_SIGNALS // (REFRESH_STEPS * step_cost))
    for first in range(0, steps, steps_at_once):
        end = min(first + steps_at_once, steps)
        launch(
            _run_chains,
            visible_layer.out if first else visible,
            visible_layer,
            hidden_layer,
            tuple(seed.tolist()),
            first,
            end,
            tasks=ceil_div(chains, block),
            cost=step_cost * (end - first),
        )
    return visible_layer.out, hidden_layer.out
