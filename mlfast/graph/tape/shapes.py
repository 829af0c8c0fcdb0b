"""Views, reshapes, concatenation and padding on a tape. Most of their gradients are views."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mlfast.graph import layouts, lowering
from mlfast.graph import operations as op
from mlfast.graph.tape.tape import Backward, Tape, fresh, like


def _alias(value: Tensor) -> Tensor:
    """A call may return its input, but on a tape each result has a gradient of its own."""
    return value.as_strided(value.shape, value.stride())


def reshaped(tape: Tape, source: Tensor, result: Tensor, order: Sequence[int] = ()) -> Tensor:
    """Note that `result`, with its axes in this order, has the values of `source` in theirs."""

    def pull(backward: Backward, gradient: Tensor) -> None:
        gradient = gradient.permute(*order) if order else gradient
        backward.add(source, layouts.reshape(gradient, source.shape))

    return tape.record(_alias(result), [source], pull)


def _parts(tape: Tape, source: Tensor, take: Callable[[Tensor], Sequence[Tensor]]) -> list[Tensor]:
    """Views that do not overlap. Their gradients are put together once all are complete."""
    parts = [_alias(part) for part in take(source)]

    def pull(backward: Backward) -> None:
        gradients = [backward.take(part) for part in parts]
        covered = sum(gradient.numel() for gradient in gradients if gradient is not None)
        whole = like(source, layouts.dense_axis(source))
        if 0 < covered < whole.numel():
            layouts.copy(
                torch.zeros((), dtype=whole.dtype, device="cpu").expand(whole.shape), whole
            )
        for gradient, place in zip(gradients, take(whole), strict=True):
            if gradient is not None:
                layouts.copy(gradient, place)
        if covered:
            backward.add(source, whole)

    tape.record_all(parts, [source], pull)
    return parts


def viewed(tape: Tape, source: Tensor, take: Callable[[Tensor], Any]) -> Any:
    """`take(source)`, which is a view or a sequence of them."""
    probe = take(torch.empty(source.shape, device="meta"))
    if not isinstance(probe, Tensor):
        return _parts(tape, source, take)
    if probe.numel() < source.numel():
        return _parts(tape, source, lambda whole: [take(whole)])[0]
    order = sorted(range(probe.ndim), key=probe.stride, reverse=True)
    return reshaped(tape, source, take(source), order)


def joined(tape: Tape, parts: Sequence[Tensor], axis: int, whole: Tensor) -> Tensor:
    """Note a concatenation.

    In a dense block each is the one before and one more part. It then hands its gradient on to that
    one, and so the parts need no sums of their own.
    """
    axis %= whole.ndim
    key, pieces = (axis, *map(id, parts)), list(parts)
    if (earlier := tape.known.get(key[:-1])) is not None:
        pieces = [earlier[0], parts[-1]]

    def pull(backward: Backward, gradient: Tensor) -> None:
        sizes = [piece.shape[axis] for piece in pieces]
        for piece, part in zip(pieces, gradient.split(sizes, axis), strict=True):
            backward.add(piece, part)

    whole = _alias(whole)
    tape.known[key] = whole, parts  # which keeps their ids apart
    return tape.record(whole, parts, pull)


def pad(tape: Tape, step: op.Pad, destination: lowering.Destination) -> Tensor:
    """Its gradient is the opposite padding."""

    def pull(backward: Backward, gradient: Tensor) -> None:
        opposite = op.Pad(gradient, [-width for width in step.widths])
        backward.add(step.input, lowering.lower(opposite, fresh(gradient)))

    return tape.record(lowering.lower(step, destination), [step.input], pull)
