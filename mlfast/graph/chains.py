"""Which operations one kernel can do in a row: conv → norm → add → activation → pool."""

from typing import Any

from mlfast.graph import operations as op
from mlfast.graph.operations import Chain, Operation, Operator
from mlfast.kernels.epilogue import IDENTITY, RELU, Activation, Curve, Merge

_CURVES = {
    Curve.CLAMP: "clamp",
    Curve.LEAKY: "LeakyReLU",
    Curve.SIGMOID: "sigmoid",
    Curve.SILU: "SiLU",
    Curve.GELU: "GELU",
    Curve.GELU_TANH: "GELU",
    Curve.HARDSIGMOID: "Hardsigmoid",
    Curve.HARDSWISH: "Hardswish",
}
_CLAMPS = {RELU: "ReLU", Activation(low=0.0, high=6.0): "ReLU6"}
_SHIFTS = Operator.ADD, Operator.SUBTRACT


def begin(operation: Operation, rank: int | None = None) -> Chain | None:
    """The chain that starts with this operation, if one can."""
    if isinstance(operation, Chain):
        return operation
    if isinstance(operation, op.Convolve):
        return Chain(operation, -1 - operation.axes)
    if isinstance(operation, op.Dense):
        return Chain(operation, -1)
    if isinstance(operation, (op.BatchNorm, op.PerChannel, op.Join, op.Activate)):
        return extend(Chain(op.View(operation.input)), operation, rank)
    return None


def per_axis(value: Any, axes: int) -> tuple[Any, ...]:
    """An option with one value for each axis."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return values * axes if len(values) == 1 else values


def tiles_its_input(pooling: op.Pooling) -> bool:
    """Whether the windows neither overlap nor reach outside, as those of `conv2d_relu` do."""
    window, *rest = (per_axis(value, pooling.axes) for value in pooling[3:7])
    return rest == [window, (0,) * pooling.axes, (1,) * pooling.axes] and not pooling.rounds_up


def _with_affine(chain: Chain, affine: op.BatchNorm | op.PerChannel, axis: int | None) -> Any:
    if chain.activation != IDENTITY or chain.residual is not None:
        return None
    if None not in (axis, chain.axis) and axis != chain.axis:
        return None
    for step in (*chain.affines[-1:], affine):
        stands_alone = step.is_training if isinstance(step, op.BatchNorm) else step.is_per_image
        if stands_alone and chain.affines:
            return None
    if getattr(affine, "is_per_image", False) and not isinstance(chain.start, op.View):
        return None
    # Scaling a shift would round it before it cancels, which data far from 0 cannot afford.
    if chain.affines and getattr(chain.affines[-1], "operator", None) in _SHIFTS:
        return None
    return chain._replace(
        axis=chain.axis or axis, affines=(*chain.affines, affine._replace(input=None))
    )


def extend(chain: Chain, operation: Operation, rank: int | None = None) -> Chain | None:
    """`chain` and then `operation`, whose input has this rank. None if no kernel does both."""
    is_active = chain.activation != IDENTITY
    if chain.pooling is not None or chain.merge != Merge.ADD_BEFORE:
        return None
    match operation:  # torch 2.11 cannot compile a pattern with positions
        case op.Same():
            return chain
        case op.BatchNorm() if rank is not None:
            return _with_affine(chain, operation, 1 - rank)
        case op.PerChannel():
            return _with_affine(chain, operation, operation.axis)
        case op.Join() if chain.residual is None:
            merge = Merge.ADD_AFTER if is_active else Merge.ADD_BEFORE
            return chain._replace(
                residual=operation.other,
                merge=Merge.MULTIPLY_AFTER if operation.is_product else merge,
            )
        case op.Activate() if not is_active:
            return chain._replace(activation=operation.activation)
        case op.Pooling() if chain.activation == RELU and isinstance(chain.start, op.Convolve):
            fits = operation.axes == chain.start.axes and chain.start.options[-1] is None
            if fits and tiles_its_input(operation):
                return chain._replace(pooling=operation._replace(input=None))
    return None


def describe(chain: Chain) -> str:
    """For `fusion_report`."""
    parts = ["linear" if isinstance(chain.start, op.Dense) else "conv"]
    for affine in chain.affines:
        is_norm = isinstance(affine, op.BatchNorm)
        parts.append("BatchNorm" if is_norm else "shift" if affine.operator in _SHIFTS else "scale")  # type: ignore[union-attr]
    if chain.activation != IDENTITY:
        parts.append(_CLAMPS.get(chain.activation, _CURVES[chain.activation.curve]))
    if chain.residual is not None:
        is_before = chain.merge == Merge.ADD_BEFORE and chain.activation != IDENTITY
        parts.insert(
            len(parts) - is_before, "multiply" if chain.merge == Merge.MULTIPLY_AFTER else "add"
        )
    return " + ".join(parts + ["pool"] * (chain.pooling is not None))
