"""Registration with torch.library.

A public op is a composite: it checks its arguments, and calls the reference or a kernel op. Kernel
ops start with an underscore, trust their arguments, and carry the fake and autograd rules.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from mlfast.ops.availability import SIMULATED
from mlfast.ops.backends import requested_backend, swap_request
from mlfast.ops.eager import with_shortcut

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("mlfast", "DEF")


def public_op(schema: str) -> Callable[[Function], Function]:
    """Register a function as `torch.ops.mlfast.<name>`. Direct calls skip the dispatcher."""

    def register(function: Function) -> Function:
        _library.define(function.__name__ + schema)
        _library.impl(function.__name__, function, "CompositeImplicitAutograd")
        return function

    return register


def _on_own_device(gpu: Callable[..., Any]) -> Callable[..., Any]:
    """Kernels launch on the current device, which the dispatcher does not set."""

    def guarded(first: torch.Tensor, *rest: Any) -> Any:
        with torch.cuda.device(first.get_device()):
            return gpu(first, *rest)

    return guarded


def _or_simulated(cpu: Callable[..., Any], gpu: Callable[..., Any]) -> Callable[..., Any]:
    def choose(*arguments: Any) -> Any:
        return (gpu if requested_backend() in SIMULATED else cpu)(*arguments)

    return choose


def _keeping_the_request(
    setup_context: Callable[..., None], backward: Callable[..., Any]
) -> tuple[Callable[..., None], Callable[..., Any]]:
    """Run backward under forward's request: under simulation, that alone selects the kernels."""

    def remember(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.request = requested_backend()
        setup_context(ctx, inputs, output)

    def restore(ctx: Any, *gradients: Any) -> Any:
        current = swap_request(ctx.request)
        try:
            return backward(ctx, *gradients)
        finally:
            swap_request(current)

    return remember, restore


def kernel_op(
    name: str,
    schema: str,
    *,
    cpu: Callable[..., Any] | None = None,
    gpu: Callable[..., Any] | None = None,
    fake: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Register and return an op that torch.compile treats as opaque.

    Its first argument is a tensor. `gpu` runs with that tensor's device current.
    """
    _library.define(name + schema)
    if gpu is not None:
        _library.impl(name, _on_own_device(gpu), "CUDA")
        cpu = gpu if cpu is None else _or_simulated(cpu, gpu)
    if cpu is not None:
        _library.impl(name, cpu, "CPU")
    op = getattr(torch.ops.mlfast, name).default
    torch.library.register_fake(op, fake, lib=_library)
    if setup_context is not None and backward is not None:
        if SIMULATED:
            setup_context, backward = _keeping_the_request(setup_context, backward)
        torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_library)
    if cpu is None or op._schema.is_mutable:
        return op
    return with_shortcut(op, cpu, setup_context, backward)


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    """Whether autograd will record an op on these tensors."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
