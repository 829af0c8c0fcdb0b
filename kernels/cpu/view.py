"""Strided views of memory, as kernels see tensors.

A view has `shape`, `strides` and `T`, and is indexed and sliced like a NumPy array, but never from
the end. Its elements are scalars or vectors. Indices are checked if NUMBA_BOUNDSCHECK=1.
Unlike Numba's arrays, views have one type for all layouts and test no index for its sign.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numba
from numba.core import cgutils, types
from numba.core.imputils import lower_getattr
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import make_attribute_wrapper, models, register_model

from mlfast.kernels.cpu.compiler.primitive import Lowering, define, primitive
from mlfast.kernels.cpu.simd import VectorType, coerce, native_lanes

View: TypeAlias = Any  # for annotations: views exist only in compiled code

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
        sizes = [cgutils.pack_array(builder, sizes) for sizes in (self.shape, self.strides)]
        return cgutils.make_anonymous_struct(
            builder, [self.data, *sizes], context.get_value_type(kind)
        )


def _index_types(index: types.Type) -> tuple[types.Type, ...]:
    return tuple(index) if isinstance(index, types.BaseTuple) else (index,)


def _rank_after(view: ViewType, index: types.Type) -> int:
    return view.ndim - sum(isinstance(kind, types.Integer) for kind in _index_types(index))


def _select(context: Any, builder: Any, view: Any, index_type: types.Type, index: Any) -> Layout:
    """Apply integers and slices to the leading axes of `view`."""
    source, kinds = Layout.unpack(builder, view), _index_types(index_type)
    is_tuple = isinstance(index_type, types.BaseTuple)
    items = cgutils.unpack_tuple(builder, index, len(kinds)) if is_tuple else [index]
    data, shape, strides = source.data, [], []
    for kind, item, size, stride in zip(kinds, items, source.shape, source.strides, strict=False):
        if isinstance(kind, types.SliceType):
            start, stop, step = cgutils.unpack_tuple(builder, item, 3)
            stop = builder.select(builder.icmp_signed("<", stop, size), stop, size)
            span = builder.add(builder.sub(stop, start), builder.sub(step, _index(1)))
            shape.append(builder.sdiv(span, step))
            strides.append(builder.mul(stride, step))
        else:
            start = context.cast(builder, item, kind, types.intp)
            if numba.config.BOUNDSCHECK:
                cgutils.do_boundscheck(context, builder, start, size)
        data = builder.gep(data, [builder.mul(start, stride)])
    return Layout(data, shape + source.shape[len(kinds) :], strides + source.strides[len(kinds) :])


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
