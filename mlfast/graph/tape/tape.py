"""Reverse-mode differentiation while launches are recorded, on tensors without data.

Each step launches its forward kernels and leaves a `Pull`, which launches its backward ones. What a
pull reads of the forward pass is thereby kept, and nothing else is.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from mlfast.graph import layouts, lowering
from mlfast.graph import operations as op

#: Takes the backward pass, and the gradient of the step's result.
type Pull = Callable[["Backward", Tensor], None]
#: Launches whatever makes a value again, and returns it.
type Recipe = Callable[["Backward"], Tensor]


class UnrecordableError(Exception):
    """There is no kernel for the gradient of this step."""


def like(value: Tensor, axis: int) -> Tensor:
    """A temporary of this value's shape, with dense channels along this axis from the end."""
    return layouts.dense_temporary(value.dtype, value.shape, axis)


def fresh(value: Tensor) -> lowering.Destination:
    """For a result that goes nowhere in particular."""
    return lambda shape, axis: layouts.dense_temporary(value.dtype, shape, axis)


class Tape:
    """The steps of one forward pass. Values are told apart by identity."""

    def __init__(self, tracked: Sequence[Tensor]) -> None:
        self.tracked, self.pulls = set(tracked), list[Callable[["Backward"], None]]()
        self.recipes = dict[Tensor, Recipe]()
        #: What one kind of step has worked out, and a later one of that kind may use.
        self.known = dict[Hashable, Any]()

    def tracks(self, *values: Any) -> bool:
        """Whether any of them needs a gradient."""
        return any(isinstance(value, Tensor) and value in self.tracked for value in values)

    def record_all(
        self, results: Sequence[Tensor], operands: Sequence[Any], pull: Callable[["Backward"], None]
    ) -> None:
        """Note a step whose `pull` takes the gradients of its results for itself."""
        if self.tracks(*operands):
            self.tracked.update(results)
            self.pulls.append(pull)

    def record(self, result: Tensor, operands: Sequence[Any], pull: Pull) -> Tensor:
        """Note a step, and return its result."""

        def pull_if_reached(backward: Backward) -> None:
            if (gradient := backward.take(result)) is not None:
                pull(backward, gradient)

        self.record_all([result], operands, pull_if_reached)
        return result


class Backward:
    """One pass back along a tape. A gradient has its value's shape, and any strides."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._terms = tape, dict[Tensor, list[Tensor]]()
        self._remade, self._unshared = dict[Tensor, Tensor](), set[Tensor]()

    def add(self, value: Any, gradient: Tensor) -> None:
        """Add to a value's gradient, if it needs one."""
        if self._tape.tracks(value):
            self._terms.setdefault(value, []).append(gradient)
            self._unshared.discard(gradient)

    def add_new(self, value: Tensor, gradient: Tensor) -> Tensor:
        """`add` a temporary that no other gradient shares, and return it."""
        self.add(value, gradient)
        self._unshared.add(gradient)
        return gradient

    def room(self, gradient: Tensor, axis: int) -> Tensor:
        """Where a pass may put what it makes of `gradient`. The same lines are already in cache."""
        if gradient in self._unshared and layouts.as_pixels(gradient, axis).is_contiguous():
            self._unshared.remove(gradient)
            return gradient
        return like(gradient, axis)

    def take(self, value: Tensor) -> Tensor | None:
        """Remove and return the gradient so far, to which a kernel can add on its way."""
        if value not in self._terms:
            return None
        total, *others = self._terms.pop(value)
        for term in others:
            chain = op.Chain(op.View(term), residual=total)
            total = lowering.lower(chain, fresh(term))
            self._unshared.add(total)
        return total

    def recall(self, value: Any) -> Any:
        """A value of the forward pass. If it has a recipe, it is made again and not kept."""
        if isinstance(value, Tensor) and value in self._tape.recipes:
            if value not in self._remade:
                self._remade[value] = self._tape.recipes[value](self)
            return self._remade[value]
        return value

    def run(self) -> None:
        """Pass the gradients that have been added back to the tape's inputs."""
        for pull in reversed(self._tape.pulls):
            pull(self)
