"""Watches a user's loss or metric for calls that run, but on the wrong pairs or on nothing.

Each array is traced to what it was made of. A pairwise loss sets outputs against outputs, or gives
both sides an axis for the other's rows. One that sets outputs against targets only because an axis
is missing on one side, as (n, 1) and (n,), was meant to go row by row.
"""

import enum
import itertools
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

_LOSSES_OF_PAIRS = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss),
    *(F.kl_div, F.hinge_embedding_loss, F.soft_margin_loss),
)
# These broadcast too, but their results do not show it.
_REDUCING = (F.gaussian_nll_loss, F.cosine_similarity, F.pairwise_distance, torch.dist, Tensor.dist)
_TAKING_ONLY_A_FORM = Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.reshape_as  # of the second
_SELECTING = (
    *(Tensor.__getitem__, Tensor.index_select, Tensor.masked_select, Tensor.narrow),
    *(torch.index_select, torch.masked_select, torch.narrow),
)
_LEAVING = Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.item
_RETURNING = torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor


class BroadcastError(ValueError):
    """A function sets each output against every target."""


class _Origin(enum.Flag):
    NEITHER = 0
    OUTPUTS = enum.auto()
    TARGETS = enum.auto()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Mapping, tuple, list)):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)


def _of_n_rows(shape: tuple[int, ...]) -> str:
    return str(("n", *shape[1:])).replace("'", "")


def _check_rows_meet(
    operands: list[tuple[Any, _Origin]], row_counts: Container[int], results: Any = None
) -> None:
    """Of an operation that broadcasts, or whose `results` have the shape of one that does."""
    traced = [(tuple(x.shape), origin) for x, origin in operands if origin]
    for (long, one), (short, other) in itertools.permutations(traced, 2):
        if one == other or not 0 < len(short) < len(long) or not long[0] == short[0] > 1:
            continue
        axis, rows = -len(short), long[0]
        is_spread = results is None or any(
            x.ndim >= len(long) and x.shape[axis] == x.shape[-len(long)] == rows for x in results
        )
        if rows in row_counts and long[axis] == 1 and is_spread:
            raise BroadcastError(
                f"the loss or metric broadcasts shape {_of_n_rows(long)} against "
                f"{_of_n_rows(short)}, which sets each row's output against every row's target. "
                "Give the two one shape, or if that is meant, index the second with [None]"
            )


class _TracedArray(np.ndarray):
    """What `Tensor.numpy` gives on made-up rows."""

    origin = _Origin.NEITHER
    row_counts: Container[int] = ()

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, _TracedArray):
            self.origin, self.row_counts = source.origin, source.row_counts

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        traced = [(x, x.origin) for x in inputs if isinstance(x, _TracedArray)]
        if method == "__call__" and ufunc.signature is None:  # it works entry by entry
            _check_rows_meet(traced, self.row_counts)
        if "out" in options:
            options["out"] = tuple(map(np.asarray, options["out"]))
        plain = [np.asarray(x) if isinstance(x, _TracedArray) else x for x in inputs]
        result = getattr(ufunc, method)(*plain, **options)
        is_array = type(result) is np.ndarray
        return _traced(result, _joined(traced), self.row_counts) if is_array else result


def _traced(array: np.ndarray, origin: _Origin, row_counts: Container[int]) -> _TracedArray:
    view = array.view(_TracedArray)
    view.origin, view.row_counts = origin, row_counts
    return view


def _joined(operands: list[tuple[Any, _Origin]]) -> _Origin:
    return _Origin(sum({part.value for _, origin in operands for part in origin}))


class Watch(TorchFunctionMode):
    """For one call on these outputs and targets. `were_labels` if those were integers before."""

    def __init__(self, outputs: Any, targets: Tensor, were_labels: bool, is_trial: bool) -> None:
        super().__init__()
        self.were_labels, self.is_trial = were_labels, is_trial
        self.largest_tensor = 0
        self._row_counts = set(targets.shape[:1])  # of the batch, and of selections from it
        self._origins = WeakIdKeyDictionary()
        self._outside = _Origin.NEITHER  # of the values that have left torch, and may come back
        for tensor in _tensors((outputs, getattr(outputs, "__dict__", None))):
            self._origins[tensor] = _Origin.OUTPUTS
        self._origins[targets] = _Origin.TARGETS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._check_loss(func, args)
        result = func(*args, **(kwargs or {}))
        operands = [(x, self._origins.get(x, self._outside)) for x in _tensors((args, kwargs))]
        results, origin = list(_tensors(result)), _joined(operands)
        _check_rows_meet(operands, self._row_counts, None if func in _REDUCING else results)
        if func in _TAKING_ONLY_A_FORM:
            origin = operands[0][1]
        elif func in _SELECTING and origin:
            self._note_selection(operands[0][0], result)
        elif func in _LEAVING:
            self._outside |= origin
        elif func in _RETURNING:
            is_copy = len(operands) > (func is Tensor.new_tensor)
            origin = operands[-1][1] if is_copy else self._outside
        elif func is Tensor.__setitem__:
            self._origins[args[0]] = origin
        for tensor in results:
            self._origins[tensor] = origin
            self.largest_tensor = max(self.largest_tensor, tensor.numel())
        is_traced = self.is_trial and func is Tensor.numpy
        return _traced(result, origin, self._row_counts) if is_traced else result

    def _note_selection(self, whole: Tensor, part: Tensor) -> None:
        if min(whole.ndim, part.ndim) == 0 or len(whole) not in self._row_counts:
            return
        if len(part) not in whole.shape[1:]:  # which may be one row's columns
            self._row_counts.add(len(part))

    def _check_loss(self, func: Any, args: Any) -> None:
        if func in _LOSSES_OF_PAIRS:
            shape, given = (tuple(tensor.shape) for tensor in args[:2])
            if shape[:1] == given[:1] and shape != given and np.prod(shape + given) > 1:
                raise ValueError(f"y must have the outputs' shape {shape}, got {given}")
        elif func is F.cross_entropy:
            shape = tuple(args[0].shape)
            if shape[1:2] == (1,) or (len(shape) == 1 and self.were_labels):
                raise ValueError(
                    f"torch's cross-entropy needs a logit for each class, got shape {shape}: "
                    "for a single logit, use the default loss or BCEWithLogitsLoss"
                )
