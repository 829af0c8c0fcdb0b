"""Moves matrices between layouts. This is how kernels accept any strides and any size."""

from collections.abc import Callable
from typing import Any

from numba.core import cgutils, types

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.compiler.primitive import Lowering, primitive
from mlfast.kernels.cpu.simd import VectorType, lanes, native_lanes, shuffle
from mlfast.kernels.cpu.target import CACHE_LINE, VECTOR_BITS
from mlfast.kernels.cpu.view import Layout, View, ViewType, emit_prefetch, prefetch, vectors

# Rows that are far apart are more streams than the hardware's prefetcher can follow.
_FAR_APART = 192  # elements
_LOOK_AHEAD = 256  # bytes
_NARROW = 4  # lanes, for matrices with a side shorter than a register
_ROWS_AHEAD = 2
_ROW_START = 256  # elements, after which the hardware has caught on


@primitive
def _lanes_up_to(like: ViewType, most: types.IntegerLiteral) -> Lowering:
    count = min(native_lanes(like.scalar), most.literal_value)
    return types.IntegerLiteral(count), lambda *_: cgutils.intp_t(count)


@primitive
def _transpose_square(source: ViewType, _: ViewType, side: types.IntegerLiteral) -> Lowering:
    """Write the top left square of `source`, transposed, to that of the second view."""
    size = side.literal_value

    def emit(context: Any, builder: Any, *views: Any) -> None:
        pointer = context.get_value_type(VectorType(source.scalar, size)).as_pointer()

        def row_address(view: Layout, row: int) -> Any:
            offset = builder.mul(cgutils.intp_t(row), view.strides[0])
            return builder.bitcast(builder.gep(view.data, [offset]), pointer)

        origin, destination = (Layout.unpack(builder, view) for view in views[:2])
        rows = [builder.load(row_address(origin, row), align=1) for row in range(size)]
        for view in (origin, destination):
            with builder.if_then(
                builder.icmp_signed(">=", view.strides[0], cgutils.intp_t(_FAR_APART))
            ):
                for row in range(size):
                    emit_prefetch(builder, row_address(view, row), _LOOK_AHEAD)
        # Swap the off-diagonal blocks of ever larger squares: 2 x 2, 4 x 4, ...
        for block in (1 << level for level in range(size.bit_length() - 1)):
            upper = [size + i - block if i & block else i for i in range(size)]
            lower = [size + i if i & block else i + block for i in range(size)]
            rows = [
                shuffle(builder, rows[i & ~block], rows[i | block], lower if i & block else upper)
                for i in range(size)
            ]
        for row, value in enumerate(rows):
            builder.store(value, row_address(destination, row), align=1)

    return types.none, emit


@jit
def _runs_down_columns(matrix: View) -> bool:
    rows, columns = matrix.shape
    return columns == 1 or (rows > 1 and abs(matrix.strides[0]) < abs(matrix.strides[1]))


@jit
def _last_fit(start: int, width: int, size: int) -> int:
    """Move the last vector back to overlap the one before it, which is faster than masking."""
    return start if start + width <= size else size - width


def _vector_copy(most_lanes: int) -> Callable[[View, View], bool]:
    @jit
    def copy_if_it_fits(source: View, target: View) -> bool:
        (rows, columns), width = source.shape, _lanes_up_to(source, most_lanes)
        if target.strides[1] != 1 or columns < width:
            return False
        if source.strides[1] == 1:
            for row in range(rows):
                source_row, target_row = vectors(source[row], width), vectors(target[row], width)
                for index in range(len(source_row)):
                    target_row[index] = source_row[index]
                last = columns - width
                vectors(target[row, last:], width)[0] = vectors(source[row, last:], width)[0]
            return True
        if source.strides[0] != 1 or rows < width:
            return False
        # Follow the lines of the matrix that is more spread out, so as to use each line at once.
        follows_source = abs(source.strides[1]) > abs(target.strides[0])
        outer, inner = (columns, rows) if follows_source else (rows, columns)
        for outer_start in range(0, outer, width):
            for inner_start in range(0, inner, width):
                i, j = _last_fit(outer_start, width, outer), _last_fit(inner_start, width, inner)
                row, column = (j, i) if follows_source else (i, j)
                _transpose_square(source[row:, column:].T, target[row:, column:], width)
        return True

    return copy_if_it_fits


_wide_copy, _narrow_copy = _vector_copy(VECTOR_BITS), _vector_copy(_NARROW)


@subroutine
def copy(source: View, target: View) -> None:
    """Copy the matrix `source` into the top left corner of `target`."""
    if _runs_down_columns(target[: source.shape[0], : source.shape[1]]):
        source, target = source.T, target.T
    if not (_wide_copy(source, target) or _narrow_copy(source, target)):
        if source.shape[1] < _NARROW:  # a loop this short would cost more than its copies
            source, target = source.T, target.T
        for row in range(source.shape[0]):
            for column in range(source.shape[1]):
                target[row, column] = source[row, column]


@jit
def copy_stack(source: View, target: View) -> None:
    """`copy` for three axes, of which the first or the second is looped over."""
    if len(source) >= _NARROW and (source.strides[0] == 1 or target.strides[0] == 1):
        for row in range(source.shape[1]):
            copy(source[:, row], target[:, row])
    else:
        for index in range(len(source)):
            copy(source[index], target[index])


@subroutine
def _fill_with_zeros(matrix: View) -> None:
    if _runs_down_columns(matrix):
        matrix = matrix.T
    columns, is_dense = matrix.shape[1], matrix.strides[1] == 1
    for row in range(len(matrix)):
        if is_dense and columns >= lanes(matrix):
            for start in range(0, columns, lanes(matrix)):
                vectors(matrix[row, _last_fit(start, lanes(matrix), columns) :])[0] = 0
        elif is_dense and columns >= _NARROW:
            for start in range(0, columns, _NARROW):
                vectors(matrix[row, _last_fit(start, _NARROW, columns) :], _NARROW)[0] = 0
        else:
            for column in range(columns):
                matrix[row, column] = 0


@jit
def clear(matrix: View) -> None:
    """Fill a matrix, which is often empty, with zeros."""
    if matrix.shape[0] > 0 and matrix.shape[1] > 0:
        _fill_with_zeros(matrix)


@jit
def prefetch_share(matrix: View, share: int, shares: int) -> None:
    """Start to fetch one share of a matrix's rows, to hide the wait behind other work."""
    if matrix.strides[1] == 1:
        line = CACHE_LINE * lanes(matrix) // (VECTOR_BITS // 8)
        for row in range(share * len(matrix) // shares, (share + 1) * len(matrix) // shares):
            for start in range(0, matrix.shape[1], line):
                prefetch(matrix[row, start:])


@subroutine
def gather_rows(source: View, rows: View, target: View) -> None:
    """Copy these rows of `source`, which the hardware cannot foresee, to the top of `target`."""
    for index in range(len(rows)):
        ahead = rows[min(index + _ROWS_AHEAD, len(rows) - 1)]
        prefetch_share(source[ahead : ahead + 1, :_ROW_START], 0, 1)
        copy(source[rows[index] : rows[index] + 1], target[index:])
