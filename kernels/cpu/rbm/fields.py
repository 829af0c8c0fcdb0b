"""The input that one layer sends to the other, skipping the units that are off.

A layer's state is one bit per unit, in words of 64. The weights are cut into panels of 64 receiving
units, so a chain's fields are one wide vector, to which each active unit adds one row.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.gemm.packing import pack_panels
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.simd import Vector, lowest_bit, to_bits
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, local, prefetch, strided, vectors

GROUP = 64  # units: the bits of a word, and 8 accumulators with AVX2

# 64 x 64 weights (16 KiB in float32) stay in L1 while this many chains use them.
MOST_CHAINS = 64
_FEW_CHAINS = 16  # fewer use too few of the weights to be worth fetching them all


class Connections(NamedTuple):
    """What a layer receives."""

    weight: View  # (groups, senders, 64)
    bias: View  # (groups * 64,)


class State(NamedTuple):
    """A layer's units in a block of chains."""

    active: View  # (chains, groups) bits
    unsent: View  # (chains, groups) bits of the units that the other layer's fields are wrong about
    values: View  # (chains, groups * 64), read only where units may lie between 0 and 1


@jit
def _pad_bias(_: int, bias: View, padded: View) -> None:
    for unit in range(len(padded)):
        padded[unit] = bias[unit] if unit < len(bias) else -math.inf


def padded_bias(bias: Tensor) -> Tensor:
    """`Connections.bias`. The units that fill up the last group are never on."""
    padded = temporary(bias, round_up(len(bias), GROUP))
    launch(_pad_bias, bias, padded, tasks=1, cost=len(padded))
    return padded


def connections(weight: Tensor, bias: Tensor) -> Connections:
    """Pack `weight`, (senders, receivers), beside a `padded_bias`."""
    return Connections(pack_panels(weight[None], GROUP)[:, 0], bias)


@jit
def _unpack_group(group: int, packed: View, weight: View) -> None:
    columns = weight[:, group * GROUP : (group + 1) * GROUP]
    copy(packed[group, :, : columns.shape[1]], columns)


def unpack(packed: Tensor, weight: Tensor) -> None:
    """Fill `weight` from what `connections` has made of it."""
    launch(_unpack_group, packed, weight, tasks=len(packed), cost=4 * packed[0].numel())


def block_size(chains: int) -> int:
    """How many chains one task takes. No result depends on it."""
    return min(MOST_CHAINS, ceil_div(chains, torch.get_num_threads()))


def state_scratch(dtype: torch.dtype, chains: int, units: int) -> State:
    """Room for the `State` of `units` units."""
    groups = ceil_div(units, GROUP)
    bits = Scratch(torch.int64, (chains, groups))
    return State(bits, bits, Scratch(dtype, (chains, groups * GROUP)))


@jit
def load_state(units: View, state: State, skip_zeros: bool) -> None:
    """Fill `state` from a (chains, units) matrix."""
    copy(units, state.values)
    mark_senders(state, len(units), units.shape[1], skip_zeros)


@subroutine
def mark_senders(state: State, chains: int, units: int, skip_zeros: bool) -> None:
    """Set the bits of `state` from its values."""
    values = vectors(state.values, GROUP)
    for group in range(values.shape[1]):
        left = max(0, units - group * GROUP)
        present = (1 << left) - 1 if left < GROUP else -1
        for chain in range(chains):
            nonzero = to_bits(values[chain, group] != 0) if skip_zeros else -1
            state.active[chain, group] = state.unsent[chain, group] = nonzero & present


@jit
def reset_fields(inputs: Connections, group: int, fields: View) -> None:
    """Set one group's `fields`, a vector per chain, to what they are when no sender is on."""
    for chain in range(len(fields)):
        fields[chain] = vectors(inputs.bias, GROUP)[group]


@jit
def rows_of(weight: View, group: int, first: int) -> View:
    """One group's panel from row `first`, as vectors whose stride the compiler knows."""
    rows = vectors(weight, GROUP)[group, first:, 0]
    return strided(rows, rows.shape, (GROUP,))


@jit
def add_rows(total: Vector, rows: View, senders: int, values: View) -> Vector:
    """Add `values[unit] * rows[unit]` for each unit whose bit is set in `senders`."""
    values = strided(values, values.shape, (1,))
    while senders != 0:
        unit = lowest_bit(senders)
        total += values[unit] * rows[unit]
        senders &= senders - 1
    return total


@jit
def _add_flips(total: Vector, rows: View, flipped: int, active: int, signs: View) -> Vector:
    while flipped != 0:
        unit = lowest_bit(flipped)
        total += signs[active >> unit & 1] * rows[unit]
        flipped &= flipped - 1
    return total


@jit
def add_inputs(
    senders: State, is_binary: bool, inputs: Connections, group: int, fields: View
) -> None:
    """Add the unsent units' weights to one group's `fields`, or subtract them for units now off."""
    signs = local(senders.values, 2)
    signs[0], signs[1] = -1, 1
    ahead = ceil_div(GROUP, max(len(fields), _FEW_CHAINS))
    for word in range(senders.active.shape[1]):
        rows = rows_of(inputs.weight, group, word * GROUP)
        for chain in range(len(fields)):
            for row in range(ahead * chain, ahead * (chain + 1)):
                prefetch(rows[GROUP + row :])  # the next word's weights, a share for each chain
            unsent, total = senders.unsent[chain, word], fields[chain]
            if is_binary:
                total = _add_flips(total, rows, unsent, senders.active[chain, word], signs)
            else:
                total = add_rows(total, rows, unsent, senders.values[chain, word * GROUP :])
            fields[chain] = total
