"""Captures one module's `forward` whole with torch's compiler, or says why that cannot be done."""

import builtins
import collections
import functools
import gc
import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mlfast.graph.backend import compile_graph
from mlfast.graph.watch import Watch
from mlfast.graph.weights import Weights
from mlfast.kernels.forking import preparing
from mlfast.kernels.precision import HIGHEST
from mlfast.ops.dispatch.internals import compiler_settings, forget_graphs, is_capture_failure

_SETTINGS = {
    "recompile_limit": 24,  # graphs of one module: for grad modes, batch 1, layouts and the like
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would never fire
    "trace_numpy": False,  # it would run NumPy's functions, and draw its numbers, in torch
    "suppress_errors": False,
}
_MOST_WATCHED_STARTS = 2  # a module that keeps changing is left to torch's own guards
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.CodeType, Tensor, str, bytes)
_MOST_OBJECTS = 1 << 20

_serial_numbers = itertools.count()


def _call(forward: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    return forward(module, *args, **kwargs)


def _private_call() -> Callable[..., Any]:
    """torch counts and keeps graphs by code object, so each module needs one of its own."""
    code = _call.__code__.replace(co_name=f"frozen_{next(_serial_numbers)}")
    return types.FunctionType(code, {"__name__": __name__, "__builtins__": builtins})


def _forget(call: Any) -> None:
    forget_graphs(call.__code__)
    call.__globals__.clear()


def _holds_bounded_deque(module: nn.Module) -> bool:
    seen, waiting = set[int](), list[Any]([module])
    while waiting and len(seen) < _MOST_OBJECTS:
        value = waiting.pop()
        if isinstance(value, collections.deque) and value.maxlen is not None:
            return True
        if id(value) not in seen and not isinstance(value, (*_OPAQUE, Capture)):
            seen.add(id(value))
            waiting += gc.get_referents(value)
    return False


def _reason(error: Exception) -> str:
    """The compiler's first line, and the line of the user's code that it is about."""
    lines = str(error).splitlines() or [type(error).__name__]
    places = [line.strip() for line in lines if line.lstrip().startswith('File "')]
    return f"torch.compile cannot follow it ({', '.join([lines[0], *places[-1:]])})"


class Capture:
    """The graphs of one module. A copy or a pickle starts with none."""

    def __init__(self, weights: Weights, precision: str = HIGHEST) -> None:
        self.weights, self.precision = weights, precision
        self.refusal: str | None = None
        self._compiled: Callable[..., Any] | None = None
        self._watch: Watch | None = None
        self._starts = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Capture, (self.weights, self.precision)

    def _is_outdated(self, module: nn.Module) -> bool:
        if self.refusal is not None:
            return False
        watch = self._watch
        return self._compiled is None or (watch is not None and watch.has_changed(module))

    def _start_anew(self, module: nn.Module) -> None:
        if _holds_bounded_deque(module):
            self.refusal = "it holds a deque with a maxlen, which torch.compile gets wrong"
            return
        self._starts += 1
        watch = Watch(module) if self._starts <= _MOST_WATCHED_STARTS else None
        call = _private_call()
        compiled = torch.compile(
            call,
            backend=functools.partial(
                compile_graph,
                precision=self.precision,
                weights=self.weights,
                watch=watch and weakref.proxy(watch),
            ),
            fullgraph=True,
            options={"guard_filter_fn": watch.keeps} if watch else None,
        )
        self._compiled, self._watch = compiler_settings(**_SETTINGS)(compiled), watch
        # The graphs hang on the code object, where the garbage collector cannot see their cycles.
        weakref.finalize(self._compiled, _forget, call).atexit = False

    def run(self, forward: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Return `forward(module, *args, **kwargs)`."""
        if self._is_outdated(module):
            with preparing:
                if self._is_outdated(module):
                    self._start_anew(module)
        if self._compiled is None or self.refusal is not None:
            return forward(module, *args, **kwargs)
        try:
            return self._compiled(forward, module, args, kwargs)
        except Exception as error:
            if not is_capture_failure(error):
                raise
            reason = _reason(error)
        result = forward(module, *args, **kwargs)  # if the input was at fault, this says so
        self.refusal = reason
        return result
