"""A map's points as vectors: one point, or a bundle of `LANES` points, coordinate by coordinate.

A map is an (n, width) float32 matrix, whose width is a power of two. Columns beyond its dimension
hold zeros, which no force changes. The width is a `Constant`, so each compiles kernels of its own.
"""

import itertools
from collections.abc import Callable
from typing import Any

from numba.core import cgutils, types

from mlfast.kernels.cpu.compiler.jit import ConstantType, jit
from mlfast.kernels.cpu.compiler.primitive import Lowering, primitive
from mlfast.kernels.cpu.simd import Vector, VectorType, coerce, maximum, minimum, shuffle
from mlfast.kernels.cpu.view import Layout, View, ViewType, vectors

LANES = 16


def padded_width(dimensions: int) -> int:
    """The width of a map that has this many coordinates."""
    return 1 << (dimensions - 1).bit_length()


@primitive
def _literal(width: ConstantType, factor: types.IntegerLiteral) -> Lowering:
    count = width.value * factor.literal_value
    return types.IntegerLiteral(count), lambda *_: cgutils.intp_t(count)


@jit
def as_points(matrix: View, width: Any) -> View:
    """The rows of an (n, width) matrix."""
    return vectors(matrix, _literal(width, 1))[:, 0]


@jit
def as_bundles(matrix: View, width: Any) -> View:
    """The rows of an (n, width * LANES) matrix."""
    return vectors(matrix, _literal(width, LANES))[:, 0]


def _pick(builder: Any, value: Any, order: Any) -> Any:
    return shuffle(builder, value, value, list(order))


def _joined(builder: Any, parts: list[Any]) -> Any:
    while len(parts) > 1:
        order = [*range(2 * parts[0].type.count)]
        parts = [shuffle(builder, a, b, order) for a, b in itertools.batched(parts, 2)]
    return parts[0]


def _coordinates(builder: Any, bundle: Any) -> list[Any]:
    starts = range(0, bundle.type.count, LANES)
    return [_pick(builder, bundle, range(start, start + LANES)) for start in starts]


def _addresses(context: Any, builder: Any, points: ViewType, *views: Any) -> list[Any]:
    """Of the points that the first `LANES` of some contiguous int32 name."""
    table, indices = (Layout.unpack(builder, view).data for view in views)
    table = builder.bitcast(table, context.get_value_type(points.element).as_pointer())
    rows = (builder.load(builder.gep(indices, [cgutils.intp_t(lane)])) for lane in range(LANES))
    return [builder.gep(table, [builder.zext(row, cgutils.intp_t)]) for row in rows]


@primitive
def gather(points: ViewType, _: ViewType) -> Lowering:
    """`gather(points, indices)` bundles the first `LANES` of them. Both are contiguous."""
    width = points.element.lanes

    def emit(context: Any, builder: Any, *views: Any) -> Any:
        addresses = _addresses(context, builder, points, *views)
        rows = _joined(builder, [builder.load(address, align=4) for address in addresses])
        return _pick(builder, rows, (i % LANES * width + i // LANES for i in range(LANES * width)))

    return VectorType(points.scalar, LANES * width), emit


def _scatter(accumulates: bool) -> Callable[..., None]:
    @primitive
    def write(points: ViewType, _: ViewType, bundle: VectorType) -> Lowering:
        width = bundle.lanes // LANES

        def emit(context: Any, builder: Any, table: Any, indices: Any, value: Any) -> None:
            rows = _pick(
                builder, value, (i % width * LANES + i // width for i in range(bundle.lanes))
            )
            for lane, address in enumerate(_addresses(context, builder, points, table, indices)):
                point = _pick(builder, rows, range(lane * width, (lane + 1) * width))
                if accumulates:
                    point = builder.fadd(builder.load(address, align=4), point)
                builder.store(point, address, align=4)

        return types.none, emit

    return write


#: `scatter(points, indices, bundle)` is the inverse of `gather`, and `add_at` adds in its place.
scatter, add_at = _scatter(False), _scatter(True)


@primitive
def repeated(points: ViewType, _: types.Integer) -> Lowering:
    """`repeated(points, index)` has that point in each lane. Loads broadcast at no cost."""
    width, lanes = points.element.lanes, VectorType(points.scalar, LANES)

    def emit(context: Any, builder: Any, view: Any, index: Any) -> Any:
        start = builder.gep(
            Layout.unpack(builder, view).data, [builder.mul(index, index.type(width))]
        )
        values = (builder.load(builder.gep(start, [index.type(axis)])) for axis in range(width))
        return _joined(builder, [coerce(context, builder, v, points.scalar, lanes) for v in values])

    return VectorType(points.scalar, LANES * width), emit


@primitive
def scaled(bundle: VectorType, _: VectorType) -> Lowering:
    """`scaled(bundle, factors)` multiplies each lane's point by that lane's factor."""

    def emit(_: Any, builder: Any, value: Any, factors: Any) -> Any:
        factors = _pick(builder, factors, (index % LANES for index in range(bundle.lanes)))
        return builder.fmul(value, factors, flags=["contract"])

    return bundle, emit


@primitive
def squares_plus(bundle: VectorType, _: VectorType) -> Lowering:
    """`squares_plus(bundle, start)` adds each point's squared length to its lane of `start`."""

    def emit(_: Any, builder: Any, value: Any, total: Any) -> Any:
        for part in _coordinates(builder, value):
            square = builder.fmul(part, part, flags=["contract"])
            total = builder.fadd(total, square, flags=["contract"])
        return total

    return VectorType(bundle.scalar, LANES), emit


@primitive
def sum_points(bundle: VectorType) -> Lowering:
    """The sum of a bundle's points."""
    width = bundle.lanes // LANES

    def emit(_: Any, builder: Any, value: Any) -> Any:
        while (count := value.type.count) > width:
            half = count // width // 2
            low = [index for index in range(count) if not index & half]
            high = [index + half for index in low]
            value = builder.fadd(_pick(builder, value, low), _pick(builder, value, high))
        return value

    return VectorType(bundle.scalar, width), emit


@jit
def as_lanes(line: View) -> View:
    """A line of scalars, with one for each point of a bundle at a time."""
    return vectors(line, LANES)


@jit
def clipped(bundle: Vector, limit: float) -> Vector:
    """Each coordinate, within ±limit."""
    return minimum(limit, maximum(-limit, bundle))
