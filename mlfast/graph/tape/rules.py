"""Puts any operation on a tape. It is to `lowering.lower` what training is to inference."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx.node import map_aggregate

from mlfast.graph import layouts, lowering
from mlfast.graph import operations as op
from mlfast.graph.eager import ending_of, takes_batch_moments
from mlfast.graph.tape import norms, pooling, products, shapes
from mlfast.graph.tape.tape import Backward, Tape, fresh
from mlfast.kernels.epilogue import Merge
from mlfast.ops.norm.reference import Ending


def _times(left: Tensor, right: Tensor, axis: int | None, destination: Any) -> Tensor:
    chain = op.Chain(op.View(left), axis, residual=right, merge=Merge.MULTIPLY_AFTER)
    return lowering.lower(chain, destination)


def _multiply(tape: Tape, left: Tensor, right: Tensor, axis: int, destination: Any) -> Tensor:
    def pull(backward: Backward, gradient: Tensor) -> None:
        for value, other in (left, right), (right, left):
            if tape.tracks(value):
                backward.add(value, _times(gradient, backward.recall(other), axis, fresh(value)))

    return tape.record(_times(left, right, axis, destination), (left, right), pull)


def _chain(tape: Tape, chain: op.Chain, destination: lowering.Destination) -> Tensor:
    x, anywhere = chain.start.input, fresh(chain.start.input)
    if products.is_one_product(chain):
        return products.multiply(tape, chain, destination)
    if chain.pooling is not None:
        unpooled = lower(tape, chain._replace(pooling=None), anywhere)
        return lower(tape, chain.pooling._replace(input=unpooled), destination)
    if not isinstance(chain.start, op.View):
        product = op.Chain(chain.start, chain.axis)
        x = products.multiply(tape, product, anywhere, takes_batch_moments(chain))
    axis = chain.axis or layouts.dense_axis(x)
    *affines, last = chain.affines or [None]
    for affine in affines:
        x = norms.normalise(tape, x, axis, affine, Ending(), anywhere)
    if chain.merge != Merge.MULTIPLY_AFTER:
        return norms.normalise(tape, x, axis, last, ending_of(chain), destination)
    if last is not None or chain.activation != Ending().activation:
        x = norms.normalise(tape, x, axis, last, ending_of(chain), anywhere)
    return _multiply(tape, x, chain.residual, axis, destination)


_RULES: dict[type, Callable[[Tape, Any, lowering.Destination], Tensor]] = {
    op.Chain: _chain,
    op.Pooling: pooling.pool,
    op.AdaptivePooling: pooling.pool,
    op.Mean: pooling.mean,
    op.Resample: pooling.resample,
    op.LayerNorm: norms.layer_norm,
    op.Pad: shapes.pad,
}


def lower(tape: Tape, operation: op.Operation, destination: lowering.Destination) -> Tensor:
    """Launch `operation`, whose fields are values, and return its result."""
    fields: list[Any] = []
    map_aggregate(operation, fields.append)
    if tape.tracks(*fields) or takes_batch_moments(operation):
        return _RULES[type(operation)](tape, operation, destination)
    return lowering.lower(operation, destination)
