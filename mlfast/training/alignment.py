"""Gives a user's loss or metric its targets in the shape and dtype that it was written for.

Outputs of shape (n, 1) and targets of shape (n,) broadcast to (n, n). Always reshaping the targets
would do the same to a function that squeezes its outputs, so the function is tried on made-up rows:
one that broadcasts sets each output against every target, and is blind to which row has which.
One that does so whatever it is given is refused by its `Watch`.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlfast.training.classification import are_labels
from mlfast.training.modes import evaluating
from mlfast.training.randomness import Randomness
from mlfast.training.watching import BroadcastError, Watch

_NEGLIGIBLE = 1e-4  # beside the largest result: far above float32's rounding


def _long_axes(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape[1:] if size != 1]


def _are_paired(outputs: Tensor, targets: Tensor) -> bool:
    """Whether there is one target for each output."""
    return _long_axes(outputs) == _long_axes(targets)


def _reshaped(outputs: Tensor, targets: Tensor) -> Tensor:
    """The targets in the other shape that a function may expect of them, if there is one."""
    if _are_paired(outputs, targets) and targets.shape != outputs.shape:
        return targets.reshape(outputs.shape)
    if targets.shape[1:] == (1,):
        return targets[:, 0]
    is_number_for_several = (outputs.ndim, targets.ndim) == (2, 1) and not are_labels(targets)
    return targets[:, None] if is_number_for_several else targets


def _key(outputs: Tensor, targets: Tensor) -> Any:
    """What decides the form in which a function takes its targets."""
    is_column, is_paired = targets.shape[1:] == (1,), _are_paired(outputs, targets)
    can_broadcast = targets.numel() > 1 and len(targets) > 1
    return outputs.ndim, targets.ndim, is_column, is_paired, can_broadcast, targets.dtype


def _trials(outputs: Tensor, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Rows of these shapes whose outputs suit their targets: as probabilities, logits and sizes."""
    count = next(n for n in range(7, 99) if n not in (*outputs.shape[1:], *targets.shape[1:]))
    rows = torch.arange(count, device=outputs.device)
    real = torch.promote_types(outputs.dtype, torch.float32)

    def like(tensor: Tensor, values: Tensor) -> Tensor:
        values = values.reshape(*values.shape, *[1] * (tensor.ndim - values.ndim))
        dtype = real if tensor.is_floating_point() else tensor.dtype
        return values.expand(count, *tensor.shape[1:]).to(dtype).contiguous()

    labels = hits = rows % 3 == 1
    if outputs.ndim > 1 and not _are_paired(outputs, targets):
        hits = labels[:, None] == torch.arange(outputs.shape[1], device=outputs.device)
    yield like(outputs, 0.2 + 0.6 * hits), like(targets, labels)
    yield like(outputs, 4.0 * hits - 2), like(targets, labels)
    yield like(outputs, 1.01 * 10.0**rows), like(targets, 10**rows)


def _numbers(result: Any) -> np.ndarray:
    """A result's values, in order of size. Of text, say, there are none."""
    if isinstance(result, (Mapping, tuple, list)):
        parts = result.values() if isinstance(result, Mapping) else result
        return np.concatenate([np.empty(0), *map(_numbers, parts)])
    values = np.ravel(result.cpu().double().numpy() if isinstance(result, Tensor) else result)
    return np.sort(values.astype(float)) if values.dtype.kind in "biuf" else np.empty(0)


class _Response(NamedTuple):
    """What a function gave for some rows, and how far that moved when their targets were mixed."""

    values: np.ndarray
    change: float
    largest_tensor: int


class _Call(NamedTuple):
    result: Any
    dtype: torch.dtype  # of the targets
    largest_tensor: int


def _best_forms(responses: dict[bool, _Response]) -> list[bool]:
    """Those in which the function notices mixed targets. There are two only if they disagree."""
    scale = max((np.abs(each.values).max(initial=0) for each in responses.values()), default=0)
    forms = [form for form, each in responses.items() if each.change > _NEGLIGIBLE * scale]
    if len(forms) < 2:
        return forms
    given, other = responses[False], responses[True]
    if given.largest_tensor != other.largest_tensor:  # a ranking loss, say, broadcasts once more
        return [other.largest_tensor < given.largest_tensor]
    is_same = given.values.shape == other.values.shape
    return [False] if is_same and np.allclose(given.values, other.values, _NEGLIGIBLE) else forms


class Aligned:
    """A function of (outputs, targets). Integer targets go as `real` if it wants them so."""

    def __init__(
        self, function: Callable[[Any, Tensor], Any], real: torch.dtype, *, is_loss: bool
    ) -> None:
        self.function, self.real, self.is_loss = function, real, is_loss
        self._forms: dict[Any, tuple[bool, torch.dtype]] = {}
        self._has_watched_others = False

    def __call__(self, outputs: Any, targets: Tensor) -> Any:
        if not isinstance(outputs, Tensor) or outputs.shape[:1] != targets.shape[:1]:
            return self._of_other_outputs(outputs, targets)
        if (key := _key(outputs, targets)) in self._forms:
            return self.function(outputs, self.targets_for(outputs, targets))
        other = _reshaped(outputs, targets)
        reshapes = other.shape != targets.shape and self._wants_reshaping(outputs, targets)
        call = self._watched(outputs, other if reshapes else targets)
        self._forms[key] = reshapes, call.dtype
        return call.result

    def targets_for(self, outputs: Any, targets: Tensor) -> Tensor:
        """What the function is given in place of `targets`, once it has had their like."""
        if not isinstance(outputs, Tensor) or outputs.shape[:1] != targets.shape[:1]:
            return targets
        reshapes, dtype = self._forms[_key(outputs, targets)]
        return (_reshaped(outputs, targets) if reshapes else targets).to(dtype)

    def _of_other_outputs(self, outputs: Any, targets: Tensor) -> Any:
        """Only the function knows what goes with what, so it can be refused but not helped."""
        if self._has_watched_others:
            return self.function(outputs, targets)
        with Watch(outputs, targets, were_labels=False, is_trial=False):
            result = self.function(outputs, targets)
        self._has_watched_others = targets.shape[:1] != (1,)
        return result

    def _watched(self, outputs: Tensor, targets: Tensor, is_trial: bool = False) -> _Call:
        """Call the function with the first of the targets' possible dtypes that it takes."""
        dtypes = [targets.dtype]
        if are_labels(targets):
            # torch's regression losses take integers, and then fail in the backward pass.
            is_regression = self.is_loss and _are_paired(outputs, targets)
            dtypes = [self.real] * is_regression + [targets.dtype, torch.int64, self.real]
        errors = []
        for dtype in dict.fromkeys(dtypes):
            given, were_labels = targets.to(dtype), are_labels(targets) and dtype.is_floating_point
            try:
                with Watch(outputs, given, were_labels, is_trial) as watch:
                    result = self.function(outputs, given)
                return _Call(result, dtype, watch.largest_tensor)
            except (RuntimeError, TypeError, IndexError) as error:
                errors.append(error)
        raise errors[0]

    def _wants_reshaping(self, outputs: Tensor, targets: Tensor) -> bool:
        """Raises if the shapes differ, and the trials cannot tell which form is meant."""
        running, doubt = set[bool](), "it gives another result for each shape"
        broadcasts, failure = dict[bool, BroadcastError](), ""
        for rows in _trials(outputs, targets):
            responses = {}
            for reshapes, form in ((False, rows[1]), (True, _reshaped(*rows))):
                try:
                    responses[reshapes] = self._respond(rows[0], form)
                except BroadcastError as error:
                    broadcasts[reshapes] = error
                except Exception as error:  # whatever a user's function has against these rows
                    failure = f"on made-up rows it raises {error!r}"
            running |= responses.keys()
            if len(broadcasts) == 2:
                raise broadcasts[False]
            if meant := _best_forms(responses):
                if len(meant) == 1:
                    return meant[0]
                break
        else:
            if running:  # it does not pair rows at all
                return False not in running
            doubt = failure
        if targets.shape == outputs.shape:
            return False
        raise ValueError(
            f"y must have the outputs' shape {tuple(outputs.shape)}, got {tuple(targets.shape)}. "
            f"The {'loss' if self.is_loss else 'metric'} may broadcast them: {doubt}"
        )

    def _respond(self, outputs: Tensor, targets: Tensor) -> _Response:
        calls = []
        for rows in (targets, targets.roll(1, 0)):
            with self._unnoticed(outputs.device):
                calls.append(self._watched(outputs.clone(), rows.clone(), is_trial=True))
        matched, mixed = (_numbers(call.result) for call in calls)
        is_finite = np.isfinite(matched) & np.isfinite(mixed)
        change = np.abs(matched[is_finite] - mixed[is_finite]).max(initial=0)
        return _Response(matched[is_finite], change, calls[0].largest_tensor)

    @contextlib.contextmanager
    def _unnoticed(self, device: torch.device) -> Iterator[None]:
        with (
            evaluating(self.function),
            Randomness([device]).fixed(),
            torch.autocast(device.type, enabled=False),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
