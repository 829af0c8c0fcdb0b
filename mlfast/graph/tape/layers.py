"""Puts a row of layers on a tape, each of which takes the result of the one before."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor

from mlfast.graph import layouts
from mlfast.graph import operations as op
from mlfast.graph.tape import rules, shapes
from mlfast.graph.tape.function import Recorded
from mlfast.graph.tape.spare import spare_of
from mlfast.graph.tape.tape import Tape, UnrecordableError, fresh
from mlfast.kernels.cpu.recording import temporary


def _take(tape: Tape, x: Tensor, step: Any) -> Tensor:
    operation, (function, arguments), layout = step
    if isinstance(operation, op.View):
        return shapes.viewed(tape, x, lambda source: function(source, *arguments))
    if isinstance(operation, op.Reshape):
        return shapes.reshaped(tape, x, layouts.reshape(x, layout.shape))
    if isinstance(operation, op.Chain):
        return rules.lower(
            tape, operation._replace(start=operation.start._replace(input=x)), fresh(x)
        )
    return rules.lower(tape, operation._replace(input=x), fresh(x))


def record_layers(
    steps_of: Callable[[Sequence[Any]], list[Any]],
    in_torch: Callable[[Sequence[Any]], Tensor],
    examples: Sequence[Any],
    statistics: Collection[int],
) -> Callable[[Any, list[Any]], Tensor] | None:
    """A plan for values like `examples`, of which the first is the input. None if it has none.

    A step is an operation without its input, the last call that it stands for, and the layout of
    that call's result. The plan takes the owner of its memory first.
    """

    def forward(tape: Tape, values: list[Any]) -> list[Tensor]:
        x, steps = values[0], steps_of(values)
        for step in steps:
            x = _take(tape, x, step)
        layout = layouts.dense_like(steps[-1][-1])
        if layouts.fills_like(x, layout):
            result = x.as_strided(layout.shape, layout.stride())
        else:
            layouts.copy(x, result := temporary(x, x.numel()).as_strided(x.shape, layout.stride()))
        return [shapes.reshaped(tape, x, result)]

    try:
        recorded = Recorded(forward, lambda values: [in_torch(values)], examples, statistics)
    except UnrecordableError:
        return None
    return lambda owner, values: recorded(values, spare_of(owner))[0]
