"""Strided views of memory, as kernels see tensors.

A view has `shape`, `strides` and `T`, and is indexed and sliced like a NumPy array, but never from
the end or with a step. Its elements are scalars or vectors. Indices are checked if
NUMBA_BOUNDSCHECK=1. Unlike Numba's arrays, views have one type for all layouts and test no index
for its sign.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.imputils import lower_getattr
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import make_attribute_wrapper, models, register_model

from mlfast.kernels.cpu.compiler.primitive import Lowering, define, pick_integer, primitive
from mlfast.kernels.cpu.simd import VectorType, coerce, native_lanes, shuffle
from mlfast.kernels.cpu.target import CACHE_LINE

type View = Any  # for annotations: views exist only in compiled code

_index = cgutils.intp_t


class ViewType(types.Type):
    """An `ndim`-dimensional view of `element`s. Strides always count scalars."""

    def __init__(self, element: types.Type, ndim: int) -> None:
        self.element, self.ndim = element, ndim
        self.scalar = element.scalar if isinstance(element, VectorType) else element
        super().__init__(f"View({element}, {ndim})")


@register_model(ViewType)
class _ViewModel(models.StructModel):
    def __init__(self, manager: Any, kind: ViewType) -> None:
        sizes = types.UniTuple(types.intp, kind.ndim)
        members = [("data", types.CPointer(kind.scalar)), ("shape", sizes), ("strides", sizes)]
        super().__init__(manager, kind, members)


make_attribute_wrapper(ViewType, "shape", "shape")
make_attribute_wrapper(ViewType, "strides", "strides")


@dataclass
class Layout:
    """The LLVM values that make up a view."""

    data: Any
    shape: list[Any]
    strides: list[Any]

    @classmethod
    def unpack(cls, builder: Any, view: Any) -> "Layout":
        data, shape, strides = cgutils.unpack_tuple(builder, view, 3)
        return cls(data, *(cgutils.unpack_tuple(builder, sizes) for sizes in (shape, strides)))

    def pack(self, context: Any, builder: Any, kind: ViewType) -> Any:
        view = builder.insert_value(context.get_value_type(kind)(ir.Undefined), self.data, 0)
        for field, sizes in enumerate((self.shape, self.strides), 1):
            for axis, size in enumerate(sizes):
                view = builder.insert_value(view, size, (field, axis))
        return view


def _index_types(index: types.Type) -> tuple[types.Type, ...]:
    return tuple(index) if isinstance(index, types.BaseTuple) else (index,)


def _rank_after(view: ViewType, index: types.Type) -> int:
    return view.ndim - sum(isinstance(kind, types.Integer) for kind in _index_types(index))


def _select(context: Any, builder: Any, view: Any, index_type: types.Type, index: Any) -> Layout:
    """Apply integers and slices to the leading axes of `view`."""
    kinds = _index_types(index_type)
    is_tuple = isinstance(index_type, types.BaseTuple)
    items = cgutils.unpack_tuple(builder, index, len(kinds)) if is_tuple else [index]
    data, shape, strides = builder.extract_value(view, 0), [], []
    for axis in range(view.type.elements[1].count):
        kind, stride = (
            kinds[axis] if axis < len(kinds) else None,
            builder.extract_value(view, (2, axis)),
        )
        if isinstance(kind, types.Integer):
            start = context.cast(builder, items[axis], kind, types.intp)
            if numba.config.BOUNDSCHECK:
                cgutils.do_boundscheck(
                    context, builder, start, builder.extract_value(view, (1, axis))
                )
        else:
            size, start = builder.extract_value(view, (1, axis)), None
            if kind is not None:
                assert not kind.has_step
                start, stop = (builder.extract_value(items[axis], field) for field in (0, 1))
                size = builder.sub(pick_integer(builder, "<", stop, size), start)
                size = pick_integer(builder, ">", size, _index(0))
            shape.append(size)
            strides.append(stride)
        if start is not None:
            data = builder.gep(data, [builder.mul(start, stride)])
    return Layout(data, shape, strides)


def _getitem(view: ViewType, index: types.Type) -> Lowering:
    rank = _rank_after(view, index)
    result = ViewType(view.element, rank) if rank else view.element

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        selected = _select(context, builder, values[0], index, values[1])
        if rank:
            return selected.pack(context, builder, result)
        pointer = builder.bitcast(selected.data, context.get_value_type(result).as_pointer())
        return builder.load(pointer, align=1)

    return result, emit


def _setitem(view: ViewType, index: types.Type, value: types.Type) -> Lowering | None:
    def emit(context: Any, builder: Any, *values: Any) -> None:
        data = _select(context, builder, values[0], index, values[1]).data
        element = coerce(context, builder, values[2], value, view.element)
        builder.store(element, builder.bitcast(data, element.type.as_pointer()), align=1)

    return None if _rank_after(view, index) else (types.none, emit)


def _length(view: ViewType) -> Lowering:
    return types.intp, lambda _, builder, value: Layout.unpack(builder, value).shape[0]


_INDEX_KINDS = (types.Integer, types.SliceType, types.BaseTuple)
define(operator.getitem, _getitem, *((ViewType, index) for index in _INDEX_KINDS))
define(operator.setitem, _setitem, *((ViewType, index, types.Type) for index in _INDEX_KINDS))
define(len, _length, (ViewType,))


@infer_getattr
class _ViewAttributes(AttributeTemplate):
    key = ViewType

    def resolve_T(self, view: ViewType) -> ViewType:  # noqa: N802
        return view


@lower_getattr(ViewType, "T")
def _transposed(context: Any, builder: Any, kind: ViewType, value: Any) -> Any:
    view = Layout.unpack(builder, value)
    return Layout(view.data, view.shape[::-1], view.strides[::-1]).pack(context, builder, kind)


@primitive
def vectors(view: ViewType, lanes: types.IntegerLiteral | None = None) -> Lowering:
    """View the last axis, which must be contiguous, as whole vectors: by default, registers."""
    count = native_lanes(view.scalar) if lanes is None else lanes.literal_value
    result = ViewType(VectorType(view.scalar, count), view.ndim)

    def emit(context: Any, builder: Any, value: Any, *_: Any) -> Any:
        layout = Layout.unpack(builder, value)
        layout.shape[-1] = builder.udiv(layout.shape[-1], _index(count))
        layout.strides[-1] = _index(count)
        return layout.pack(context, builder, result)

    return result, emit


@primitive
def strided(origin: ViewType, shape: types.BaseTuple, _: types.BaseTuple) -> Lowering:
    """The view with this shape and these strides that starts where `origin` does. Unchecked."""
    result = ViewType(origin.element, len(shape))

    def emit(context: Any, builder: Any, value: Any, *sizes: Any) -> Any:
        shape_and_strides = (cgutils.unpack_tuple(builder, part, result.ndim) for part in sizes)
        return Layout(Layout.unpack(builder, value).data, *shape_and_strides).pack(
            context, builder, result
        )

    return result, emit


@primitive
def address(_: ViewType) -> Lowering:
    """Where a view starts, as an integer."""

    def emit(_: Any, builder: Any, value: Any) -> Any:
        return builder.ptrtoint(Layout.unpack(builder, value).data, _index)

    return types.intp, emit


@primitive
def moved(view: ViewType, _: types.Integer) -> Lowering:
    """`moved(view, address)` has the shape and strides of `view`, and starts there. Unchecked."""

    def emit(context: Any, builder: Any, value: Any, start: Any) -> Any:
        layout = Layout.unpack(builder, value)
        layout.data = builder.inttoptr(start, layout.data.type)
        return layout.pack(context, builder, view)

    return view, emit


@primitive
def item_bytes(view: ViewType) -> Lowering:
    """The size of one scalar."""
    return types.intp, lambda *_: _index(view.scalar.bitwidth // 8)


def _emit_masked(builder: Any, name: str, line: Layout, kind: Any, value: Any = None) -> Any:
    """Load or store the lanes that `line` has room for."""
    count = builder.trunc(line.shape[0], cgutils.int32_t)
    numbers = ir.VectorType(cgutils.int32_t, kind.count)(list(range(kind.count)))
    counts = builder.insert_element(numbers, count, cgutils.int32_t(0))
    mask = builder.icmp_signed("<", numbers, shuffle(builder, counts, counts, [0] * kind.count))
    place = [builder.bitcast(line.data, kind.as_pointer()), cgutils.int32_t(1), mask]
    result, operands = (kind, [*place, kind(None)]) if value is None else (None, [value, *place])
    signature = ir.FunctionType(result or ir.VoidType(), [operand.type for operand in operands])
    full_name = f"llvm.masked.{name}.v{kind.count}{kind.element.intrinsic_name}.p0"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, full_name), operands
    )


@primitive
def load_part(line: ViewType, lanes: types.IntegerLiteral) -> Lowering:
    """The first scalars of a contiguous line as a vector, with zeros where it is too short."""
    result = VectorType(line.scalar, lanes.literal_value)

    def emit(context: Any, builder: Any, value: Any, count: Any) -> Any:
        layout, kind = Layout.unpack(builder, value), context.get_value_type(result)
        loaded, is_whole = cgutils.alloca_once(builder, kind), _has(builder, layout, kind.count)
        with builder.if_else(is_whole, likely=True) as (whole, part):
            with whole:
                pointer = builder.bitcast(layout.data, kind.as_pointer())
                builder.store(builder.load(pointer, align=1), loaded)
            with part:
                builder.store(_emit_masked(builder, "load", layout, kind), loaded)
        return builder.load(loaded)

    return result, emit


@primitive
def store_part(_: ViewType, __: VectorType) -> Lowering:
    """`store_part(line, vector)` writes as many lanes as the contiguous line has room for."""

    def emit(_: Any, builder: Any, value: Any, vector: Any) -> None:
        layout, kind = Layout.unpack(builder, value), vector.type
        with builder.if_else(_has(builder, layout, kind.count), likely=True) as (whole, part):
            with whole:
                builder.store(vector, builder.bitcast(layout.data, kind.as_pointer()), align=1)
            with part:
                _emit_masked(builder, "store", layout, kind, vector)

    return types.none, emit


def _has(builder: Any, line: Layout, count: int) -> Any:
    return builder.icmp_signed(">=", line.shape[0], _index(count))


def emit_prefetch(builder: Any, address: Any, bytes_ahead: int) -> None:
    """Emit a hint to fetch a cache line into L2. Any address is safe."""
    line = builder.gep(builder.bitcast(address, cgutils.voidptr_t), [_index(bytes_ahead)])
    signature = ir.FunctionType(ir.VoidType(), [line.type] + [cgutils.int32_t] * 3)
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [line, *map(cgutils.int32_t, (0, 2, 1))])  # read, into L2, data


@primitive
def prefetch(view: ViewType) -> Lowering:
    """Start to fetch the first element of `view`, which need not exist."""
    size = getattr(view.element, "lanes", 1) * view.scalar.bitwidth // 8

    def emit(_: Any, builder: Any, value: Any) -> None:
        for offset in range(0, size, CACHE_LINE):
            emit_prefetch(builder, Layout.unpack(builder, value).data, offset)

    return types.none, emit


@primitive
def local(like: ViewType, *shape: types.IntegerLiteral) -> Lowering:
    """A small uninitialised view on the stack, with the elements of `like`."""
    sizes = [size.literal_value for size in shape]
    lanes = getattr(like.element, "lanes", 1)
    result = ViewType(like.element, len(sizes))

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        block = cgutils.alloca_once(builder, context.get_data_type(like.element), math.prod(sizes))
        data = builder.bitcast(block, context.get_data_type(like.scalar).as_pointer())
        strides = [_index(lanes * math.prod(sizes[axis + 1 :])) for axis in range(len(sizes))]
        return Layout(data, list(map(_index, sizes)), strides).pack(context, builder, result)

    return result, emit
