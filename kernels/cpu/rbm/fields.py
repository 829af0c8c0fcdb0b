"""The input that one layer sends to the other, skipping the units that are off.

A layer's state is one bit per unit, in words of 64. The weights are cut into panels of 64 receiving
units, so a chain's fields are one wide vector, to which each active unit adds one row.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.matmul import pack_panels
from mlfast.kernels.cpu.memory import ceil_div, padded
from mlfast.kernels.cpu.simd import lowest_bit, to_bits
from mlfast.kernels.cpu.threads import Scratch
from mlfast.kernels.cpu.view import View, local, prefetch, vectors

GROUP = 64  # units: the bits of a word, and 8 accumulators with AVX2

# 64 x 64 weights (16 KiB in float32) stay in L1 while this many chains use them.
MOST_CHAINS = 64


class Connections(NamedTuple):
    """What a layer receives."""

    weight: View  # (groups, senders, 64)
    bias: View  # (groups * 64,)


class State(NamedTuple):
    """A layer's units in a block of chains."""

    active: View  # (chains, groups) bits
    unsent: View  # (chains, groups) bits of the units that the other layer's fields are wrong about
    values: View  # (chains, groups * 64), read only where units may lie between 0 and 1


def padded_bias(bias: Tensor) -> Tensor:
    """`Connections.bias`. The units that fill up the last group are never on."""
    return padded(bias, GROUP, -torch.inf)


def connections(weight: Tensor, bias: Tensor) -> Connections:
    """Pack `weight`, (senders, receivers), beside a `padded_bias`."""
    return Connections(pack_panels(weight[None], GROUP)[:, 0], bias)


def unpack(packed: Connections, weight: Tensor, bias: Tensor) -> None:
    """The inverse of `connections`."""
    for panel, columns in zip(packed.weight, weight.split(GROUP, 1), strict=True):
        columns.copy_(panel[:, : columns.shape[1]])
    bias.copy_(packed.bias[: len(bias)])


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
def add_inputs(
    senders: State, is_binary: bool, inputs: Connections, group: int, fields: View
) -> None:
    """Add the unsent units' weights to one group's `fields`, or subtract them for units now off."""
    signs = local(senders.values, 2)
    signs[0], signs[1] = -1, 1
    for word in range(senders.active.shape[1]):
        rows = vectors(inputs.weight, GROUP)[group, word * GROUP :, 0]
        values = senders.values[:, word * GROUP :]
        for chain in range(len(fields)):
            active, unsent, total = (
                senders.active[chain, word],
                senders.unsent[chain, word],
                fields[chain],
            )
            prefetch(rows[GROUP + chain :])  # the next word's weights, a row per chain
            while unsent != 0:
                unit = lowest_bit(unsent)
                total += (signs[active >> unit & 1] if is_binary else values[chain, unit]) * rows[
                    unit
                ]
                unsent &= unsent - 1
            fields[chain] = total
