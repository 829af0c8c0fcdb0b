"""Captures one module's `forward` whole with torch's compiler, or says why that cannot be done."""

import builtins
import collections
import functools
import gc
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mlfast.graph.backend import compile_graph
from mlfast.graph.weights import Weights
from mlfast.kernels.forking import preparing
from mlfast.ops.dispatch.internals import compiler_settings, is_capture_failure

_SETTINGS = {
    "recompile_limit": 24,  # graphs of one module: for grad modes, batch 1, layouts and the like
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would never fire
    "trace_numpy": False,  # it would run NumPy's functions, and draw its numbers, in torch
    "suppress_errors": False,
}
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.CodeType, Tensor, str, bytes)
_MOST_OBJECTS = 1 << 20

_serial_numbers = itertools.count()


def _call(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


def _private_call() -> Callable[..., Any]:
    """torch counts and keeps graphs by code object, so each module needs one of its own."""
    code = _call.__code__.replace(co_name=f"frozen_{next(_serial_numbers)}")
    return types.FunctionType(code, {"__name__": __name__, "__builtins__": builtins})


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

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.refusal: str | None = None
        self._compiled: Callable[..., Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Capture, (self.weights,)

    def _compile(self, module: nn.Module) -> None:
        if _holds_bounded_deque(module):
            self.refusal = "it holds a deque with a maxlen, which torch.compile gets wrong"
            return
        backend = functools.partial(compile_graph, weights=self.weights)
        compiled = torch.compile(_private_call(), backend=backend, fullgraph=True)
        self._compiled = compiler_settings(**_SETTINGS)(compiled)

    def run(self, module: nn.Module, forward: Callable[..., Any], *call: Any) -> Any:
        """Return `forward(module, *args, **kwargs)`, where `call` is `(args, kwargs)`."""
        args, kwargs = (module, *call[0]), call[1]
        if self._compiled is None and self.refusal is None:
            with preparing:
                if self._compiled is None:
                    self._compile(module)
        if self._compiled is None or self.refusal is not None:
            return forward(*args, **kwargs)
        try:
            return self._compiled(forward, args, kwargs)
        except Exception as error:
            if not is_capture_failure(error):
                raise
            reason = _reason(error)
        result = forward(*args, **kwargs)  # if the input was at fault, this says so
        self.refusal = reason
        return result
