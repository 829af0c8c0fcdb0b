"""Registration with torch.library.

A public op is a composite: it checks its arguments, and calls the reference or a kernel op. Kernel
ops start with an underscore, trust their arguments, and carry the fake and autograd rules.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("mlfast", "DEF")


def public_op(schema: str) -> Callable[[Function], Function]:
    """Register a function as `torch.ops.mlfast.<name>`. Direct calls skip the dispatcher."""

    def register(function: Function) -> Function:
        _library.define(function.__name__ + schema)
        _library.impl(function.__name__, function, "CompositeImplicitAutograd")
        return function

    return register


def kernel_op(
    name: str,
    schema: str,
    *,
    cpu: Callable[..., Any],
    fake: Callable[..., Any],
    setup_context: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Register and return an op that torch.compile treats as opaque."""
    _library.define(name + schema)
    _library.impl(name, cpu, "CPU")
    op = getattr(torch.ops.mlfast, name).default
    torch.library.register_fake(op, fake, lib=_library)
    if backward is not None:
        torch.library.register_autograd(op, backward, setup_context=setup_context, lib=_library)
    return op


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    """Whether autograd will record an op on these tensors."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
