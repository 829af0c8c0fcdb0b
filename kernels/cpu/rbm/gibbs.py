"""Block Gibbs sampling. A task runs a block of chains through all steps, on one bit per unit."""

from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.functions import exp
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.random import group_noise
from mlfast.kernels.cpu.rbm.fields import (
    Connections,
    State,
    block_size,
    compute_fields,
    connections,
    load_state,
    state_scratch,
)
from mlfast.kernels.cpu.simd import (
    Vector,
    broadcast,
    convert,
    from_bits,
    to_bits,
    where,
)
from mlfast.kernels.cpu.threads import BETWEEN_SIGNALS, Scratch, launch
from mlfast.kernels.cpu.view import View, vectors
from mlfast.kernels.gibbs_noise import GROUP, NOISE_LEVELS


class _Layer(NamedTuple):
    inputs: Connections
    state: State
    out: View  # (chains, units)


@jit
def _is_on(field: Vector, noise: Vector) -> Vector:
    """u < sigmoid(field), as u e^-field < 1 - u: no division, and both tails keep their digits."""
    level = convert(noise, field)
    return (level + 0.5) * exp(-field) < (NOISE_LEVELS - level) - 0.5


@subroutine
def _sample(
    senders: State,
    layer: _Layer,
    fields: View,
    seed: tuple[int, int],
    first_chain: int,
    half_step: int,
    is_binary: bool,
) -> None:
    for group in range(layer.state.active.shape[1]):
        if is_binary:  # two calls, so that the test is folded out of the inner loop
            compute_fields(senders, True, layer.inputs, group, fields)
        else:
            compute_fields(senders, False, layer.inputs, group, fields)
        for chain in range(len(fields)):
            noise = group_noise(seed, first_chain + chain, half_step, group)
            layer.state.active[chain, group] = to_bits(_is_on(fields[chain], noise))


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
    fields: View,
    seed: tuple[int, int],
    first_step: int,
    end_step: int,
) -> None:
    first, end = block * len(fields), (block + 1) * len(fields)
    load_state(start[first:end], visible.state, True)
    block_fields = vectors(fields, GROUP)[: len(start) - first, 0]
    for step in range(first_step, end_step):
        _sample(visible.state, hidden, block_fields, seed, first, 2 * step, step > first_step)
        _sample(hidden.state, visible, block_fields, seed, first, 2 * step + 1, True)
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
            state_scratch(dtype, block, len(bias)),
            weight.new_empty(chains, len(bias)),
        )
        for matrix, bias in ((weight.T, visible_bias), (weight, hidden_bias))
    )
    step_cost = block * (weight.numel() + 100 * (sum(weight.shape) + GROUP))
    steps_at_once = 1 + BETWEEN_SIGNALS // step_cost
    for first in range(0, steps, steps_at_once):
        end = min(first + steps_at_once, steps)
        launch(
            _run_chains,
            visible_layer.out if first else visible,
            visible_layer,
            hidden_layer,
            Scratch(dtype, (block, GROUP)),
            tuple(seed.tolist()),
            first,
            end,
            tasks=ceil_div(chains, block),
            cost=step_cost * (end - first),
        )
    return visible_layer.out, hidden_layer.out
