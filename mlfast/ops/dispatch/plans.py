"""Plans: what is worked out once for all calls that have the same description.

A planner takes a call's arguments. It checks them, chooses a path, and returns a plan, which is a
function of those same arguments. It may look at a tensor's layout, but must neither read its values
nor keep it.
"""

import functools
import logging
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from mlfast.kernels.forking import preparing
from mlfast.kernels.precision import planning
from mlfast.ops.dispatch.backends import log
from mlfast.ops.dispatch.internals import dispatch_keys, dispatch_state, is_transformed
from mlfast.ops.dispatch.requests import request
from mlfast.ops.precision import gpu_settings

type Plan = Callable[..., Any]
type Planner = Callable[..., Plan]

_MOST_PLANS = 1024  # for each planner
_PLAIN = {Tensor, nn.Parameter}
_ATOMS = {int, bool, float, str, type(None)}


class _UndescribedError(Exception):
    """No description would cover all that a planner may see of this call."""


def _place(tensor: Tensor) -> Hashable:
    if not tensor.is_cuda:
        return tensor.device
    if torch.cuda.is_current_stream_capturing():  # a choice made now could neither time nor check
        raise _UndescribedError
    return tensor.device, gpu_settings()


def _describe(value: Any) -> Hashable:
    kind: Any = type(value)
    if kind in _PLAIN:
        place = None if value.is_cpu else _place(value)
        layout = value.shape, value.stride(), value.dtype
        return layout, value.requires_grad, dispatch_keys(value), place
    if kind in _ATOMS:
        return kind, value
    if isinstance(value, (list, tuple)):
        return kind, *map(_describe, value)
    if isinstance(value, Tensor):
        raise _UndescribedError
    return kind, value.device if kind is torch.Generator else value


def _thread_settings() -> Hashable:
    if is_transformed():
        raise _UndescribedError
    modes = torch.is_grad_enabled(), torch.get_default_dtype(), dispatch_state()
    return modes, request.backend, planning.precision, torch.get_num_threads()


class Plans:
    """The most recent plans of one planner."""

    def __init__(self, planner: Planner, most: int = _MOST_PLANS) -> None:
        self._planner, self._most, self._plans = planner, most, dict[Hashable, Plan]()
        _all_plans.add(self)

    def find(self, *arguments: Any) -> Plan:
        """The plan for a call with these arguments, on this thread, now."""
        description = None
        try:
            description = _thread_settings(), *map(_describe, arguments)
            return self._plans[description]
        except KeyError:
            pass
        except (_UndescribedError, TypeError, RuntimeError):  # not hashable, or without strides
            description = None
        if request.is_trial:  # the lock is held by the thread that waits for this one
            return self._planner(*arguments)
        with preparing:
            plan = self._planner(*arguments)
            if description is not None:
                if len(self._plans) >= self._most:
                    del self._plans[next(iter(self._plans))]
                self._plans[description] = plan
        return plan

    def clear(self) -> None:
        """Forget all plans."""
        self._plans.clear()


_all_plans = weakref.WeakSet[Plans]()


def forget_plans() -> None:
    """For when something changes that no description covers, such as the cost model's rates."""
    for plans in list(_all_plans):
        plans.clear()


def planned(planner: Planner) -> Callable[..., Any]:
    """Turn a planner into the function that it plans. Arguments are positional."""
    plans = Plans(planner)

    @functools.wraps(planner)
    def call(*arguments: Any) -> Any:
        # The compiler traces the planner, and its guards do the work of the description.
        if torch.compiler.is_compiling() or log.isEnabledFor(logging.DEBUG):
            return planner(*arguments)(*arguments)
        return plans.find(*arguments)(*arguments)

    return call
