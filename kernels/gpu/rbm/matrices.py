"""Matrices as kernels' arguments: the caller's, and ours in the form that tensor cores read."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlfast.kernels.gpu.constants import SEAL
from mlfast.kernels.gpu.products import PARTS, split
from mlfast.kernels.sizes import round_up

_SIDE = tl.constexpr(64)  # of a tile that is being split


class Matrix(NamedTuple):
    """A matrix of any strides. Outside it, reads give 0 and writes do nothing."""

    data: tl.tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    seal: tl.constexpr = SEAL


class Parts(NamedTuple):
    """A matrix as a sum of bfloat16 ones, largest first, padded so that tiles need no masks."""

    data: tl.tensor
    strides: tuple[int, ...]  # of part, row and column
    seal: tl.constexpr = SEAL


def as_matrix(tensor: Tensor) -> Matrix:
    """Describe a tensor of two axes."""
    return Matrix(tensor, tuple(tensor.shape), tensor.stride())


def as_parts(tensor: Tensor) -> Parts:
    """Describe a tensor of (parts, rows, columns)."""
    return Parts(tensor, tensor.stride())


@triton.jit
def _locate(matrix: Matrix, row: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    offset = tl.cast(row, tl.int64) * matrix.strides[0]
    offset += tl.cast(column, tl.int64) * matrix.strides[1]
    is_inside = (row < matrix.shape[0]) & (column < matrix.shape[1])
    return matrix.data + offset, is_inside != 0  # the interpreter may hold it as an integer


@triton.jit
def load(matrix: Matrix, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Read a tile."""
    pointers, is_inside = _locate(matrix, row, column)
    return tl.load(pointers, is_inside, other=0)


@triton.jit
def store(matrix: Matrix, row: tl.tensor, column: tl.tensor, values: tl.tensor) -> None:
    """Write a tile."""
    pointers, is_inside = _locate(matrix, row, column)
    tl.store(pointers, values, is_inside)


@triton.jit
def part_at(parts: Parts, part: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers to a tile of one part."""
    offset = tl.cast(part, tl.int64) * parts.strides[0] + row.to(tl.int64) * parts.strides[1]
    return parts.data + offset + column.to(tl.int64) * parts.strides[2]


@triton.jit
def store_parts(
    parts: Parts, row: tl.tensor, column: tl.tensor, values: tl.tensor, count: tl.constexpr
) -> None:
    """Write the `count` largest parts of a float32 tile."""
    tiles = split(values)
    for part in tl.static_range(count):
        tl.store(part_at(parts, part, row, column), tiles[part])


@triton.jit
def split_tile(matrix: Matrix, out: Parts) -> None:
    """Write all parts of a tile."""
    across = tl.cdiv(out.strides[1], _SIDE)
    row = tl.program_id(0) // across * _SIDE + tl.arange(0, _SIDE)[:, None]
    column = tl.program_id(0) % across * _SIDE + tl.arange(0, _SIDE)[None, :]
    store_parts(out, row, column, load(matrix, row, column), PARTS)


def split_matrix(matrix: Tensor, tile_rows: int, tile_columns: int) -> Tensor:
    """The parts of a float32 matrix, padded with zeros to whole tiles of multiples of 64."""
    rows, columns = round_up(len(matrix), tile_rows), round_up(matrix.shape[1], tile_columns)
    parts = matrix.new_empty(PARTS.value, rows, columns, dtype=torch.bfloat16)
    split_tile[(rows * columns // _SIDE.value**2,)](as_matrix(matrix), as_parts(parts))
    return parts
