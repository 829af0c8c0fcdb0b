"""A Numba type that lowers to an LLVM vector, with its operators.

A vector has any number of lanes: LLVM spreads a wide one over several registers. A scalar operand
is converted to the vector's type and broadcast. `a * b + c` becomes a fused multiply-add, and no
other liberty is taken with floating point, so NaN and Inf behave as in IEEE 754.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from mlfast.kernels.cpu.compiler.primitive import Lowering, define, primitive
from mlfast.kernels.cpu.target import CPU_FEATURES, VECTOR_BITS

type Vector = Any  # for annotations: vectors exist only in compiled code


class VectorType(types.Type):
    """`lanes` floats, integers or booleans."""

    def __init__(self, scalar: types.Type, lanes: int) -> None:
        self.scalar, self.lanes = scalar, lanes
        self.is_float = isinstance(scalar, types.Float)
        self.is_signed = getattr(scalar, "signed", False)
        super().__init__(f"{scalar}x{lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        lane = manager.lookup(kind.scalar).get_value_type()
        super().__init__(manager, kind, ir.VectorType(lane, kind.lanes))


def native_lanes(scalar: types.Type) -> int:
    """How many `scalar`s fill one register."""
    return VECTOR_BITS // scalar.bitwidth


def shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    """Emit the vector whose lanes are those of `first` then `second`, picked by `order`."""
    return builder.shuffle_vector(first, second, ir.VectorType(cgutils.int32_t, len(order))(order))


def coerce(context: Any, builder: Any, value: Any, source: types.Type, target: types.Type) -> Any:
    """Convert `value` to `target`, broadcasting a scalar if that is a vector type."""
    if isinstance(source, VectorType) or not isinstance(target, VectorType):
        return context.cast(builder, value, source, target)
    lane = context.cast(builder, value, source, target.scalar)
    first = builder.insert_element(context.get_value_type(target)(None), lane, cgutils.int32_t(0))
    return shuffle(builder, first, first, [0] * target.lanes)


def _call_llvm(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Call the intrinsic `llvm.<name>`, overloaded on its last argument, a vector."""
    vector = values[-1].type
    signature = ir.FunctionType(result, [value.type for value in values])
    full_name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, full_name), values
    )


def _lanewise(
    operation: Callable[..., Any], *operands: types.Type, result: types.Type | None = None
) -> Lowering:
    """Apply `operation(builder, kind, *vectors)` after broadcasting the scalar operands."""
    kind = next(operand for operand in operands if isinstance(operand, VectorType))

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        pairs = zip(values, operands, strict=True)
        return operation(builder, kind, *(coerce(context, builder, *pair, kind) for pair in pairs))

    return VectorType(result or kind.scalar, kind.lanes), emit


# Operators

_ARITHMETIC = {  # the builder's method for floats, signed integers and unsigned integers
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "truediv": ("fdiv", "", ""),
    "and": ("", "and_", "and_"),
    "or": ("", "or_", "or_"),
    "xor": ("", "xor", "xor"),
    "lshift": ("", "shl", "shl"),
    "rshift": ("", "ashr", "lshr"),
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_BINARY = [(VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)]


def _arithmetic(name: str, builder: Any, kind: VectorType, left: Any, right: Any) -> Any:
    on_floats, on_signed, on_unsigned = _ARITHMETIC[name]
    if kind.is_float:
        return getattr(builder, on_floats)(left, right, flags=["contract"])
    return getattr(builder, on_signed if kind.is_signed else on_unsigned)(left, right)


def _compare(symbol: str, builder: Any, kind: VectorType, left: Any, right: Any) -> Any:
    if kind.is_float:
        compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
    else:
        compare = builder.icmp_signed if kind.is_signed else builder.icmp_unsigned
    return compare(symbol, left, right)


def _negate(builder: Any, kind: VectorType, value: Any) -> Any:
    return builder.fneg(value) if kind.is_float else builder.sub(value.type(None), value)


def _absolute(builder: Any, _: VectorType, value: Any) -> Any:
    return _call_llvm(builder, "fabs", value.type, value)


def _invert(builder: Any, _: VectorType, value: Any) -> Any:
    return builder.not_(value)


def _lane_count(vector: VectorType) -> Lowering:
    return types.IntegerLiteral(vector.lanes), lambda *_: cgutils.intp_t(vector.lanes)


def _lane(vector: VectorType, _: types.Integer) -> Lowering:
    return vector.scalar, lambda _, builder, *values: builder.extract_element(*values)


for _name in _ARITHMETIC:
    _rule = functools.partial(_lanewise, functools.partial(_arithmetic, _name))
    define(getattr(operator, f"__{_name}__"), _rule, *_BINARY)
    define(getattr(operator, f"__i{_name}__"), _rule, *_BINARY)
for _name, _symbol in _COMPARISONS.items():
    _rule = functools.partial(_lanewise, functools.partial(_compare, _symbol), result=types.boolean)
    define(getattr(operator, _name), _rule, *_BINARY)
define(operator.neg, functools.partial(_lanewise, _negate), (VectorType,))
define(operator.invert, functools.partial(_lanewise, _invert), (VectorType,))
define(abs, functools.partial(_lanewise, _absolute), (VectorType,))
define(len, _lane_count, (VectorType,))
define(operator.getitem, _lane, (VectorType, types.Integer))


# Lane by lane


@primitive
def where(mask: VectorType, if_true: types.Type, if_false: types.Type) -> Lowering:
    """Choose lane by lane. One of the two choices may be a scalar."""
    kind, choices = _lanewise(lambda _, __, *pair: pair, if_true, if_false)

    def emit(context: Any, builder: Any, condition: Any, *values: Any) -> Any:
        chosen = builder.select(condition, *choices(context, builder, *values))
        # The fence keeps `x[i] = where(m, y, x[i])` from becoming a slow masked store.
        return (
            _call_llvm(builder, "arithmetic.fence", chosen.type, chosen)
            if kind.is_float
            else chosen
        )

    return kind, emit


def _pick(symbol: str, builder: Any, kind: VectorType, left: Any, right: Any) -> Any:
    return builder.select(_compare(symbol, builder, kind, left, right), left, right)


@primitive
def maximum(left: types.Type, right: types.Type) -> Lowering:
    """The larger operand; `right` if either is NaN."""
    return _lanewise(functools.partial(_pick, ">"), left, right)


@primitive
def minimum(left: types.Type, right: types.Type) -> Lowering:
    """The smaller operand; `right` if either is NaN."""
    return _lanewise(functools.partial(_pick, "<"), left, right)


@primitive
def sqrt(vector: VectorType) -> Lowering:
    """The correctly rounded square root."""
    return vector, lambda _, builder, value: _call_llvm(builder, "sqrt", value.type, value)


# Types and constants. `like` is a vector or a view: only its type matters.


class FloatFormat(NamedTuple):
    """The constants of float32 or float64."""

    eps: float
    tiny: float  # the smallest normal number
    mantissa_bits: int
    exponent_bias: int


@primitive
def float_format(like: Any) -> Lowering:
    """The `FloatFormat` of `like`."""
    info = np.finfo(str(like.scalar))
    constants = FloatFormat(float(info.eps), float(info.tiny), info.nmant, info.maxexp - 1)
    kind = types.NamedTuple([types.float64] * 2 + [types.int64] * 2, FloatFormat)
    return kind, lambda context, builder, _: context.get_constant_generic(builder, kind, constants)


@primitive
def lanes(like: Any, registers: types.IntegerLiteral | None = None) -> Lowering:
    """How many scalars of `like` fill `registers` registers (default 1), as a constant."""
    count = native_lanes(like.scalar) * (1 if registers is None else registers.literal_value)
    return types.IntegerLiteral(count), lambda *_: cgutils.intp_t(count)


@primitive
def broadcast(value: types.Number, like: Any) -> Lowering:
    """`value` in every lane of a vector like `like`, or like its elements if it is a view."""
    kind = getattr(like, "element", like)
    return kind, lambda context, builder, scalar, _: coerce(context, builder, scalar, value, kind)


@primitive
def lane_numbers(count: types.IntegerLiteral) -> Lowering:
    """The int64 vector 0, 1, ..., count - 1."""
    kind = VectorType(types.int64, count.literal_value)
    return kind, lambda context, *_: context.get_value_type(kind)(list(range(kind.lanes)))


@primitive
def convert(vector: VectorType, like: Any) -> Lowering:
    """Convert to the scalar type of `like`, which may also be a type such as `np.int32`."""
    result = VectorType(getattr(like, "instance_type", None) or like.scalar, vector.lanes)

    def emit(context: Any, builder: Any, value: Any, _: Any) -> Any:
        widens = getattr(vector.scalar, "bitwidth", 1) < result.scalar.bitwidth
        if vector.is_float and result.is_float:
            cast = builder.fpext if widens else builder.fptrunc
        elif vector.is_float:
            cast = builder.fptosi if result.is_signed else builder.fptoui
        elif result.is_float:
            cast = builder.sitofp if vector.is_signed else builder.uitofp
        elif widens:
            cast = builder.sext if vector.is_signed else builder.zext
        else:
            cast = builder.trunc
        return cast(value, context.get_value_type(result))

    return result, emit


def _bitcast(result: types.Type) -> Lowering:
    def emit(context: Any, builder: Any, value: Any, *_: Any) -> Any:
        return builder.bitcast(value, context.get_value_type(result))

    return result, emit


@primitive
def as_integers(vector: VectorType) -> Lowering:
    """The bits of each float, as a signed integer."""
    return _bitcast(VectorType(types.Integer.from_bitwidth(vector.scalar.bitwidth), vector.lanes))


@primitive
def as_floats(vector: VectorType) -> Lowering:
    """The floats that have these bits."""
    return _bitcast(VectorType(getattr(types, f"float{vector.scalar.bitwidth}"), vector.lanes))


@primitive
def split_lanes(vector: VectorType) -> Lowering:
    """The low and then the high half of each 64-bit lane, as int32."""
    return _bitcast(VectorType(types.int32, 2 * vector.lanes))


# Across lanes


@primitive
def to_bits(mask: VectorType) -> Lowering:
    """An int64 whose bit i is lane i."""

    def emit(_: Any, builder: Any, value: Any) -> Any:
        return builder.zext(builder.bitcast(value, ir.IntType(mask.lanes)), ir.IntType(64))

    return types.int64, emit


@primitive
def from_bits(_: types.Integer) -> Lowering:
    """The 64-lane mask whose lane i is bit i of an int64."""
    return _bitcast(VectorType(types.boolean, 64))


@primitive
def lowest_bit(_: types.Integer) -> Lowering:
    """The position of the lowest set bit of an int64, which must not be 0."""
    return types.int64, lambda _, builder, bits: builder.cttz(bits, cgutils.true_bit)


@primitive
def sum_lanes(vector: VectorType) -> Lowering:
    """The sum of the lanes, added pairwise."""
    return _reduce(functools.partial(_arithmetic, "add"), vector)


@primitive
def sum_each(vectors: types.UniTuple) -> Lowering:
    """`sum_lanes` of each vector. Two share every addition, which takes a third of the work."""
    kind = vectors.dtype
    result = types.UniTuple(kind.scalar, len(vectors))

    def emit(context: Any, builder: Any, members: Any) -> Any:
        packed, half = cgutils.unpack_tuple(builder, members), kind.lanes
        while (half := half // 2) > 0:
            low = [lane for lane in range(2 * kind.lanes) if not lane & half]
            orders = low, [lane + half for lane in low]
            packed = [
                builder.fadd(*(shuffle(builder, *pair, order) for order in orders))
                for pair in itertools.zip_longest(packed[::2], packed[1::2], fillvalue=packed[-1])
            ]
        sums = [
            builder.extract_element(packed[i // kind.lanes], cgutils.int32_t(i % kind.lanes))
            for i in range(len(vectors))
        ]
        return context.make_tuple(builder, result, sums)

    return result, emit


@primitive
def max_lane(vector: VectorType) -> Lowering:
    """The largest lane."""
    return _reduce(functools.partial(_pick, ">"), vector)


def _reduce(operation: Callable[..., Any], vector: VectorType) -> Lowering:
    def emit(_: Any, builder: Any, value: Any) -> Any:
        while (half := value.type.count // 2) > 0:
            parts = (shuffle(builder, value, value, [*range(i, i + half)]) for i in (0, half))
            value = operation(builder, vector, *parts)
        return builder.extract_element(value, cgutils.int32_t(0))

    return vector.scalar, emit


# LLVM has no portable instruction for an order that is not constant.
_X86_PERMUTATIONS = {
    "float32x16": ("avx512f", "llvm.x86.avx512.permvar.sf.512"),
    "float32x8": ("avx2", "llvm.x86.avx2.permps"),
}


@primitive
def permute(vector: VectorType, _: VectorType) -> Lowering:
    """`permute(vector, order)` has lane `order[i]`, an int32, of `vector` in lane i."""

    def emit(_: Any, builder: Any, value: Any, order: Any) -> Any:
        feature, name = _X86_PERMUTATIONS.get(str(vector), ("", ""))
        if CPU_FEATURES.get(feature):
            signature = ir.FunctionType(value.type, [value.type, order.type])
            function = cgutils.get_or_insert_function(builder.module, signature, name)
            return builder.call(function, [value, order])
        result = value
        for lane in map(cgutils.int32_t, range(vector.lanes)):
            picked = builder.extract_element(value, builder.extract_element(order, lane))
            result = builder.insert_element(result, picked, lane)
        return result

    return vector, emit


@primitive
def halves(vector: VectorType) -> Lowering:
    """The first and the second half of the lanes."""
    half = vector.lanes // 2
    result = types.UniTuple(VectorType(vector.scalar, half), 2)

    def emit(context: Any, builder: Any, value: Any) -> Any:
        parts = [shuffle(builder, value, value, [*range(i, i + half)]) for i in (0, half)]
        return context.make_tuple(builder, result, parts)

    return result, emit


@primitive
def concatenate(first: VectorType, second: VectorType) -> Lowering:
    """The lanes of `first`, then those of `second`, which has the same type."""
    result = VectorType(first.scalar, first.lanes + second.lanes)
    return result, lambda _, builder, a, b: shuffle(builder, a, b, [*range(result.lanes)])
