"""Calls a CPU kernel without the dispatcher, wherever that would do nothing but take time.

An op written in Python pays for two trips through it, which is more than a small kernel takes.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet


def _bits(*keys: DispatchKey) -> int:
    return functools.reduce(operator.or_, (DispatchKeySet(key).raw_repr() for key in keys))


# Inference mode drops the keys of autograd. A mode, a transform, a subclass, another device or a
# lazy negation adds one.
_TENSOR, _THREAD = _bits(DispatchKey.CPU, DispatchKey.AutocastCPU), _bits(DispatchKey.BackendSelect)
_PLAIN_TENSORS = {_TENSOR, _TENSOR | _bits(DispatchKey.ADInplaceOrView, DispatchKey.AutogradCPU)}
_PLAIN_THREADS = {_THREAD, _THREAD | _bits(DispatchKey.ADInplaceOrView)}


def _is_unobserved(tensors: list[Tensor]) -> bool:
    return (
        torch._C._dispatch_tls_local_include_set().raw_repr() in _PLAIN_THREADS
        and not torch._C._has_torch_function(tensors)
        and not torch.autograd._profiler_enabled()
        and {torch._C._dispatch_keys(tensor).raw_repr() for tensor in tensors} <= _PLAIN_TENSORS
    )


def with_shortcut(
    op: Any,
    cpu: Callable[..., Any],
    setup_context: Callable[..., None] | None,
    backward: Callable[..., Any] | None,
) -> Callable[..., Any]:
    """Return a function that does what `op` does. The rest is what `op` was registered with."""

    def run(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowADInplaceOrView():  # so that no result counts as a view
            return cpu(*arguments)

    def forward(ctx: Any, *arguments: Any) -> Any:
        results = run(*arguments)
        setup_context(ctx, arguments, results)  # type: ignore[misc]
        return results

    recorded = op
    if backward is not None:
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        recorded = type(op._opname, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return op(*arguments)
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if not _is_unobserved(tensors):
            return op(*arguments)
        is_recorded = torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)
        return (recorded if is_recorded else run)(*arguments)

    return call
