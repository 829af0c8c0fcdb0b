"""Saves memory in training: where autograd would keep a norm's result, it keeps how to make it.

The norm's own backward pass holds its operands anyway. So the result costs one light pass when the
next layer's gradient needs it, and no memory until then.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from mlfast.ops.dispatch.internals import may_hook_saved_tensors, version

_FEWEST_BYTES = 1 << 20  # a smaller result is not worth a call
_LONGEST_CHAIN = 8  # of results that are each other's residuals, and so come back all at once


class _Kept(NamedTuple):
    """A tensor as it is. Hooks turn off autograd's own check for changes, so this makes it."""

    tensor: Tensor
    version: int

    def get(self) -> Tensor:
        if version(self.tensor) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(self.tensor.shape)}"
            )
        return self.tensor


class _Recipe:
    """A call that is made at most once more."""

    def __init__(self, function: Callable[..., Tensor], arguments: list[Any]) -> None:
        self._function, self._arguments, self._result = function, arguments, list[Tensor]()
        earlier = [x.recipe.depth for x in arguments if isinstance(x, _Dropped)]
        self.depth: int = 1 + max(earlier, default=0)

    @torch.no_grad()
    def result(self) -> Tensor:
        if not self._result:
            values = (x.get() if isinstance(x, (_Kept, _Dropped)) else x for x in self._arguments)
            self._result.append(self._function(*values))
        return self._result[0]


class _Dropped(NamedTuple):
    """A view of a recipe's result."""

    recipe: _Recipe
    layout: tuple[Any, ...]

    def get(self) -> Tensor:
        return self.recipe.result().as_strided(*self.layout)


class _Current(threading.local):
    recipes: weakref.WeakKeyDictionary[UntypedStorage, _Recipe] | None = None


_current = _Current()


def _pack(tensor: Tensor) -> _Kept | _Dropped:
    if _current.recipes and (recipe := _current.recipes.get(tensor.untyped_storage())):
        return _Dropped(recipe, (tensor.shape, tensor.stride(), tensor.storage_offset()))
    return _Kept(tensor.detach(), version(tensor))


@contextlib.contextmanager
def recomputing(tensors: list[Tensor]) -> Iterator[None]:
    """For work on these tensors that changes nothing in place.

    It stands back for the caller's own hooks, such as those of checkpointing.
    """
    if not may_hook_saved_tensors(tensors):
        yield
        return
    _current.recipes = weakref.WeakKeyDictionary()
    try:
        with saved_tensors_hooks(_pack, lambda saved: saved.get()):
            yield
    finally:
        _current.recipes = None


def repeatable(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Make a call that always gives the same new tensor, and whose gradient keeps its operands."""
    out = function(*arguments)
    if torch.compiler.is_compiling() or _current.recipes is None:
        return out
    if out.requires_grad and out.nbytes >= _FEWEST_BYTES:
        recipe = _Recipe(function, [_pack(x) if isinstance(x, Tensor) else x for x in arguments])
        if recipe.depth <= _LONGEST_CHAIN:
            _current.recipes[out.untyped_storage()] = recipe
    return out
