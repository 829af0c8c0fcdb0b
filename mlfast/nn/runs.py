"""Runs neighbouring stock layers as one program each way, on the CPU."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlfast.graph import chains
from mlfast.graph import operations as op
from mlfast.graph.patterns import BY_CALL
from mlfast.kernels.epilogue import Curve
from mlfast.kernels.precision import planning
from mlfast.nn.calls import calls_of, normalise_images, normalise_rows
from mlfast.nn.layers import counts_batches
from mlfast.ops.dispatch.backends import choose_kernel, on_gpu
from mlfast.ops.dispatch.internals import is_plain_cpu_call
from mlfast.ops.dispatch.plans import Plans
from mlfast.ops.precision import in_float32, is_autocast, replaces_autocast

#: Takes the module that the layers belong to, and the input and the values of their calls.
type RunPlan = Callable[[nn.Module, list[Any]], Tensor]
#: A call without its values: the function, how many there are, and the options.
type Outline = tuple[Callable[..., Tensor], int, tuple[Any, ...]]

_CONVOLUTIONS = F.conv1d, F.conv2d, F.conv_transpose2d
_NORMS = normalise_rows, normalise_images
_MOST_RUNS, _MOST_PLANS = 256, 64
_FEWEST_PRODUCTS = 1 << 13  # a smaller call is a trial, for which no kernel is worth compiling


def _as_step(function: Any, arguments: tuple[Any, ...], input: Tensor) -> op.Operation | None:
    """None if there is no kernel for it, on an input like this."""
    step = BY_CALL[F.batch_norm if function in _NORMS else function].read(None, *arguments)
    is_gelu = isinstance(step, op.Activate) and step.activation.curve == Curve.GELU
    if input.ndim != getattr(step, "axes", input.ndim - 2) + 2 or not 1 < input.ndim <= 4:
        return None
    return None if is_gelu and input.dtype != torch.float32 else step


class _Run:
    """Layers that make these calls. Equal ones share it, and so their plans."""

    def __init__(self, outlines: tuple[Outline, ...]) -> None:
        ends = itertools.accumulate((count for _, count, _ in outlines), initial=1)
        self._places = [slice(*pair) for pair in itertools.pairwise(ends)]
        self._outlines, self.plans = outlines, Plans(self._plan, _MOST_PLANS)
        norms = [at for x, at in zip(outlines, self._places, strict=True) if x[0] in _NORMS]
        self._statistics = {place.start + offset for place in norms for offset in (0, 1)}

    def _calls(self, values: Sequence[Any]) -> list[tuple[Any, tuple[Any, ...]]]:
        pairs = zip(self._outlines, self._places, strict=True)
        return [(function, (*values[at], *options)) for (function, _, options), at in pairs]

    def in_torch(self, values: Sequence[Any]) -> Tensor:
        x = values[0]
        for function, arguments in self._calls(values):
            x = function(x, *arguments)
        return x

    @torch.no_grad()
    def _rehearse(self, values: Sequence[Any]) -> tuple[list[Tensor], int] | None:
        """Run torch's own calls, to check them. Returns each result's layout, and the products."""
        values = [
            x.clone() if at in self._statistics and x is not None else x
            for at, x in enumerate(values)
        ]
        x, layouts, products = values[0], [], 0
        for function, arguments in self._calls(values):
            if _as_step(function, arguments, x) is None:
                return None
            x = function(x, *arguments)
            layouts.append(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"))
            products += x.numel() * arguments[0][0].numel() if function in _CONVOLUTIONS else 0
        return layouts, products

    def _steps(self, values: Sequence[Any], layouts: list[Tensor]) -> list[tuple[Any, Any, Tensor]]:
        """Each chain or other operation, with the last call in it and the layout of its result."""
        steps, input = list[tuple[Any, Any, Tensor]](), values[0]
        for call, layout in zip(self._calls(values), layouts, strict=True):
            step, last = _as_step(*call, input), steps[-1][0] if steps else None
            if isinstance(last, op.Chain) and (longer := chains.extend(last, step, input.ndim)):
                steps[-1] = longer, call, layout
            else:
                steps.append((chains.begin(step, input.ndim) or step, call, layout))
            input = layout
        return steps

    def _plan_for_autocast(self, values: Sequence[Any]) -> RunPlan | None:
        with torch.autocast("cpu", enabled=False):
            if (plan := self._plan(*in_float32(values))) is None:
                return None

        def run(owner: nn.Module, values: list[Any]) -> Tensor:
            with torch.autocast("cpu", enabled=False):
                return plan(owner, in_float32(values)).to(torch.get_autocast_dtype("cpu"))

        return run

    def _plan(self, *values: Any) -> Any:
        """A `RunPlan`, or None if the layers are better called one by one."""
        tensors = [value for value in values if isinstance(value, Tensor)]
        if replaces_autocast(planning.precision, values[:1], values[1:]):
            return self._plan_for_autocast(values)
        if on_gpu(tensors[0]) or is_autocast(tensors[0]) or not is_plain_cpu_call(tensors):
            return None
        try:
            rehearsal = self._rehearse(values)
        except (RuntimeError, ValueError, TypeError, IndexError):  # which the layers raise again
            return None
        if rehearsal is None or any(tensor.dtype != tensors[0].dtype for tensor in tensors):
            return None
        layouts, products = rehearsal
        if not choose_kernel("layers", *tensors, wins=products >= _FEWEST_PRODUCTS):
            return lambda _, values: self.in_torch(values)
        if len(self._steps(values, layouts)) == 1 and not self._statistics:
            return None  # one op, which knows whether torch is faster
        from mlfast.graph.tape.layers import record_layers

        steps = functools.partial(self._steps, layouts=layouts)
        return record_layers(steps, self.in_torch, values, self._statistics)


_run_of = functools.lru_cache(_MOST_RUNS)(_Run)


def run_first_layers(
    owner: nn.Module, layers: Sequence[nn.Module], input: Tensor
) -> tuple[int, Tensor | None]:
    """Return how many of the first layers belong together, and their result if they have run.

    They start with a convolution or a norm, as an activation may have to change the input in place.
    """
    outlines, values, counters, count = list[Outline](), [input], list[Any](), 0
    for layer in layers:
        if (calls := calls_of(layer)) is None:
            break
        if not outlines and not (calls and calls[0][0] in (*_CONVOLUTIONS, *_NORMS)):
            break
        if calls and calls[0][0] in _NORMS and counts_batches(layer):
            if layer in counters:  # its second momentum may depend on its first count
                break
            counters.append(layer)
        for function, own, options in calls:
            outlines.append((function, len(own), options))
            values += own
        count += 1
    if count < 2 or not any(outline[0] in _CONVOLUTIONS for outline in outlines):
        return max(count, 1), None
    try:
        run = _run_of(tuple(outlines))
    except TypeError:  # an option is a list
        return count, None
    if (plan := run.plans.find(*values)) is None:
        return count, None
    result = plan(owner, values)
    for norm in counters:
        norm.num_batches_tracked.add_(1)
    return count, result
