"""Registration with torch.library.

A public op is a composite: it checks its arguments, and calls the reference or a kernel op. Kernel
ops start with an underscore, trust their arguments, and carry the fake and autograd rules.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlfast.kernels.precision import call_in, planning
from mlfast.ops.dispatch import internals
from mlfast.ops.dispatch.plans import Plan, Planner, Plans

_library = torch.library.Library("mlfast", "DEF")


def public_op[Function: Callable[..., Any]](schema: str) -> Callable[[Function], Function]:
    """Register a function as `torch.ops.mlfast.<name>`. Direct calls skip the dispatcher."""

    def register(function: Function) -> Function:
        _library.define(function.__name__ + schema)
        _library.impl(function.__name__, function, "CompositeImplicitAutograd")
        return function

    return register


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd will record an op on these tensors."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


class KernelOp:
    """An op that torch.compile treats as opaque. Its first argument is a tensor.

    Call it with the arguments of `schema`, and then the name of a back end. `cpu` and `gpu` are
    planners, which are not given that name. `backward` finds it in `ctx.backend`.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        *,
        cpu: Planner | None = None,
        gpu: Planner | None = None,
        fake: Callable[..., Any],
        setup_context: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> None:
        self._cpu, self._gpu = cpu, gpu
        self._kernel_plans, self._call_plans = Plans(self._plan_kernel), Plans(self._plan_call)
        self._is_mutable = "!" in schema
        _library.define(name + schema.replace(") ->", ", str backend) ->"))
        for device in ("CPU", "CUDA"):
            _library.impl(name, lambda *args: self._kernel_plans.find(*args)(*args), device)
        self.registered = getattr(torch.ops.mlfast, name).default
        torch.library.register_fake(self.registered, lambda *args: fake(*args[:-1]), lib=_library)
        self._recorded: Any = None
        if setup_context is not None and backward is not None:
            self._add_autograd(name, setup_context, backward)

    def _add_autograd(
        self, name: str, setup_context: Callable[..., None], backward: Callable[..., Any]
    ) -> None:
        def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.backend, ctx.precision = inputs[-1], planning.precision
            setup_context(ctx, inputs[:-1], output)

        def forward(ctx: Any, *arguments: Any) -> Any:
            *inputs, plan = arguments
            with internals.without_view_tracking():
                output = plan(*inputs)
            remember(ctx, tuple(inputs), output)
            return output

        def padded(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
            found = call_in(ctx.precision, backward, ctx, *gradients)
            found = found if isinstance(found, tuple) else (found,)
            return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

        torch.library.register_autograd(
            self.registered, padded, setup_context=remember, lib=_library
        )
        methods = {"forward": staticmethod(forward), "backward": staticmethod(padded)}
        self._recorded = type(name, (torch.autograd.Function,), methods)

    def _plan_kernel(self, *arguments: Any) -> Plan:
        planner = self._cpu if arguments[-1] == "numba" else self._gpu
        assert planner is not None
        plan = planner(*arguments[:-1])
        if not arguments[0].is_cuda:
            return lambda *arguments: plan(*arguments[:-1])

        def on_own_device(*arguments: Any) -> Any:  # which the dispatcher does not set
            with torch.cuda.device(arguments[0].device):
                return plan(*arguments[:-1])

        return on_own_device

    def _plan_call(self, *arguments: Any) -> Plan:
        """Skip the dispatcher where it would only take time: more than a small kernel does."""
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        is_recorded = needs_gradient(*tensors)
        if (
            self._is_mutable
            or not internals.is_plain_cpu_call(tensors)
            or internals.is_profiling()
            or (is_recorded and self._recorded is None)
        ):
            return self.registered
        plan = self._plan_kernel(*arguments)
        return (lambda *arguments: self._recorded.apply(*arguments, plan)) if is_recorded else plan

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.registered(*arguments)
        return self._call_plans.find(*arguments)(*arguments)

    def within_plan(self) -> Plan:
        """This op for one plan to call, with arguments whose description follows from its own.

        They then need no second description, which saves a few microseconds.
        """
        if torch.compiler.is_compiling():
            return self.registered
        found: list[Plan] = []

        def call(*arguments: Any) -> Any:
            if not found:
                found.append(self._call_plans.find(*arguments))
            return found[0](*arguments)

        return call


def unplanned(function: Callable[..., Any]) -> Planner:
    """The planner of a kernel that has nothing to work out beforehand."""
    return functools.wraps(function)(lambda *_: function)
