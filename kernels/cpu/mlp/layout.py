"""A network's weights, moments and activations, padded to whole panels.

Each layer's input is followed by a column of ones, so that the bias is one more weight.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.matmul import DOT_ROWS, panel_width, tileable
from mlfast.kernels.cpu.memory import round_up
from mlfast.kernels.cpu.view import View, strided


class Network(NamedTuple):
    """What the kernel works on."""

    table: View  # for each level of units: how many, their first column, their weights' offset
    state: View  # (3, weights): the weights, and the optimiser's two moments
    values: View  # (rows, columns): the levels side by side
    slopes: View  # the loss's derivatives by the units' fields, laid out alike
    is_sigmoid: int


class Layer(NamedTuple):
    """One layer's part of a `Network`."""

    units: int
    state: View  # (3, tileable(units), padded inputs)
    inputs: View
    input_slopes: View
    outputs: View
    output_slopes: View


@jit
def layer_of(network: Network, index: int) -> Layer:
    """The layer from level `index` to the next."""
    table, values, slopes = network.table, network.values, network.slopes
    first, middle, end = table[index, 1], table[index + 1, 1], table[index + 2, 1]
    units, width = table[index + 1, 0], middle - first
    state = strided(
        network.state[:, table[index, 2] :],
        (3, tileable(units), width),
        (network.state.strides[0], width, 1),
    )
    return Layer(
        units,
        state,
        values[:, first:middle],
        slopes[:, first:middle],
        values[:, middle:end],
        slopes[:, middle:end],
    )


def make_network(weights: Sequence[Tensor], rows: int, is_sigmoid: bool) -> Network:
    """Zeroed room for layers of these weights' shapes, and for batches of up to `rows`."""
    like, table, column, offset = weights[0], [], 0, 0
    panel = panel_width(like.dtype)
    widths = [like.shape[1], *(len(weight) for weight in weights), 0]
    for units, next_units in zip(widths, [*widths[1:], 0], strict=True):
        table.append((units, column, offset))
        padded = round_up(max(units + 1, tileable(units)), panel)
        column, offset = column + padded, offset + padded * tileable(next_units)
    # An odd number of panels spreads a column over all cache sets.
    values, slopes = like.new_zeros(2, round_up(rows, DOT_ROWS), table[-1][1] | panel)
    values[:, widths[0]] = 1
    return Network(
        torch.tensor(table, device="cpu"), like.new_zeros(3, offset), values, slopes, is_sigmoid
    )


def places(network: Network, which: int) -> Iterator[Tensor]:
    """Views of each layer's weight and then bias in row `which` of the state."""
    table = network.table.tolist()
    for (inputs, first, offset), (units, end, _) in itertools.pairwise(table[:-1]):
        matrix = network.state[which, offset : offset + units * (end - first)].view(units, -1)
        yield from (matrix[:, :inputs], matrix[:, inputs])
