"""A network's weights, moments and activations, padded to whole panels.

Each layer's input is followed by a column of ones, so that the bias is one more weight. A wide
input is cut into strips. These lie apart in memory, or a core's prefetcher would run on into the
strip that another core is writing.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.gemm.tiles import DOT_ROWS, panel_width, tileable
from mlfast.kernels.cpu.memory import ceil_div, round_up, with_huge_pages
from mlfast.kernels.cpu.view import View, strided

_STRIP_COLUMNS = 384  # at least: each strip ends its dot products with a sum across lanes
UPDATED_UNITS = 12  # their gradient stays in L1 until it is applied


class _Place(NamedTuple):
    """A row of `Network.table`."""

    units: int
    width: int  # its inputs, which the column of ones follows
    strips: int
    columns: int  # of a strip
    pitch: int  # from one row of a strip's inputs to the next
    first_weight: int
    first_input: int
    first_slope: int
    first_block: int


_PLACE_FIELDS = len(_Place._fields)


class Network(NamedTuple):
    """What the kernel works on."""

    table: View  # (layers, `_Place`)
    state: View  # (3 or 4, weights): the weights, two moments, and a gradient that awaits clipping
    inputs: View  # those of all layers, end to end
    slopes: View  # (rows, columns): the loss's derivatives by all layers' fields, side by side
    derivatives: View  # likewise: the activations' and dropout's
    fields: View  # (strips, rows, padded units): each strip's part of one layer's fields
    squares: View  # (blocks of all layers, 2): the sums of their weights' and their gradient's
    clipping: View  # (1,): the factor on this step's gradient


class Layer(NamedTuple):
    """One layer's part of a `Network`."""

    units: int
    width: int
    state: View  # (3 or 4, strips, tileable(units), columns)
    inputs: View  # (strips, rows, columns)
    slopes: View  # (rows, padded units)
    derivatives: View
    squares: View  # (strips * blocks of `UPDATED_UNITS`, 2)


@jit
def layer_of(network: Network, index: int) -> Layer:
    """The layer from level `index` to the next."""
    place = _Place(*tuple(network.table[index, field] for field in range(_PLACE_FIELDS)))
    units, width, strips, columns, pitch, first_weight, first_input, first_slope, first_block = (
        place
    )
    rows, height = len(network.slopes), tileable(units)
    state = strided(
        network.state[:, first_weight:],
        (len(network.state), strips, height, columns),
        (network.state.strides[0], height * columns, columns, 1),
    )
    inputs = strided(
        network.inputs[first_input:], (strips, rows, columns), (rows * pitch, pitch, 1)
    )
    slopes, derivatives = network.slopes[:, first_slope:], network.derivatives[:, first_slope:]
    return Layer(units, width, state, inputs, slopes, derivatives, network.squares[first_block:])


def _cut(width: int, panel: int) -> tuple[int, int]:
    """Return the strips, a power of two that threads can share evenly, and their columns."""
    strips = 1 << max((width // _STRIP_COLUMNS).bit_length() - 1, 0)
    return strips, round_up(ceil_div(max(width + 1, tileable(width)), strips), panel)


def make_network(weights: Sequence[Tensor], rows: int, clips: bool) -> Network:
    """Zeroed room for layers of these weights' shapes, and for batches of up to `rows`."""
    like, rows, table = weights[0], round_up(rows, DOT_ROWS), list[_Place]()
    panel = panel_width(like.dtype)
    state_size = input_size = slope_columns = blocks = 0
    for units, width in (weight.shape for weight in weights):
        strips, columns = _cut(width, panel)
        pitch = columns | panel  # an odd number of panels spreads a column over all cache sets
        firsts = state_size, input_size, slope_columns, blocks
        table.append(_Place(units, width, strips, columns, pitch, *firsts))
        state_size += strips * tileable(units) * columns
        input_size += strips * rows * pitch
        slope_columns += math.prod(_cut(units, panel))
        blocks += strips * ceil_div(units, UPDATED_UNITS)
    strips, units = max(place.strips for place in table), max(place.units for place in table)
    network = Network(
        torch.tensor(table, device="cpu"),
        with_huge_pages(like.new_empty(4 if clips else 3, state_size)).zero_(),
        like.new_zeros(input_size),
        like.new_zeros(rows, slope_columns | panel),
        like.new_zeros(rows, slope_columns | panel),
        like.new_zeros(strips, rows, round_up(units + 1, panel) | panel),
        like.new_zeros(blocks, 2, dtype=torch.float64),
        like.new_ones(1, dtype=torch.float64),
    )
    first = table[0]
    strip, column = divmod(like.shape[1], first.columns)
    network.inputs[strip * rows * first.pitch + column :: first.pitch][:rows] = 1
    return network


def widest_strip(network: Network) -> int:
    """The most columns that any layer's strips have."""
    return max(_Place(*row).columns for row in network.table.tolist())


def pairs(
    network: Network, which: int, tensors: Sequence[Tensor]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Pieces of each layer's weight and bias, with their places in row `which` of the state."""
    table = map(_Place._make, network.table.tolist())
    for place, weight, bias in zip(table, tensors[::2], tensors[1::2], strict=True):
        shape = place.strips, tileable(place.units), place.columns
        state = network.state[which, place.first_weight :][: math.prod(shape)].view(shape)
        for strip, piece in enumerate(weight.split(place.columns, 1)):
            yield piece, state[strip, : place.units, : piece.shape[1]]
        strip, column = divmod(weight.shape[1], place.columns)
        yield bias, state[strip, : place.units, column]
