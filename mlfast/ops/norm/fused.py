"""The kernel ops behind BatchNorm, gates and activations, with their fake and autograd rules.

Only the operands and two numbers for each channel are kept for the backward pass. So the output may
be changed in place.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlfast.kernels.epilogue import Activation, Curve
from mlfast.ops.dispatch.plans import Plan, Planner
from mlfast.ops.dispatch.registry import KernelOp
from mlfast.ops.norm.reference import Ending, ended, scaled
from mlfast.ops.norm.results import empty_gradients, empty_like, empty_moments

_OPERANDS = "Tensor input, Tensor? weight, Tensor? bias, Tensor? before"
_OPTIONS = (
    "Tensor? moments, bool is_of_batch, float eps, int curve, float low, float high, float slope"
)


def _recorded(name: str) -> Planner:
    def plan(*arguments: Any) -> Plan:
        from mlfast.kernels.cpu.recording import Recording
        from mlfast.ops.norm import cpu

        return Recording(getattr(cpu, name), *arguments)

    return plan


channel_moments = KernelOp(
    "_channel_moments",
    "(Tensor input) -> Tensor",
    cpu=_recorded("moments"),
    fake=empty_moments,
)

_gradients = KernelOp(
    "_normalise_gradients",
    f"(Tensor gradient, {_OPERANDS}, {_OPTIONS}, bool[4] wanted) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    cpu=_recorded("gradients"),
    fake=empty_gradients,
)


def _differentiable_gradients(gradient: Tensor, *arguments: Any) -> list[Tensor | None]:
    *operands, moments, is_of_batch, eps, curve, low, high, slope, wanted = arguments
    # Views keep apart the operands that depend on each other, as an input does on its residual.
    views: list[Any] = [x if x is None else x.view_as(x) for x in operands]
    input, weight, bias, before = views
    if moments is None:
        x = scaled(input, weight)
    else:
        mean, variance = (None, None) if is_of_batch else moments.to(input.dtype)
        x = F.batch_norm(input, mean, variance, weight, bias, is_of_batch, 0.0, eps)
    out = ended(x, Ending(before, Activation(Curve(curve), low, high, slope)))
    sources = [view for view, is_wanted in zip(views, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(out, sources, gradient, create_graph=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], _: Tensor) -> None:
    input, weight, bias, before, _, moments, *ctx.options = inputs
    ctx.save_for_backward(input, weight, bias, before, moments)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    wanted, for_after = ctx.needs_input_grad[:4], ctx.needs_input_grad[4]
    found: Any = [None] * 4
    if any(wanted):
        arguments = gradient, *ctx.saved_tensors, *ctx.options, wanted
        if torch.is_grad_enabled():  # this pass is itself being differentiated
            found = _differentiable_gradients(*arguments)
        else:
            found = _gradients(*arguments, ctx.backend)
    results = (x if is_wanted else None for x, is_wanted in zip(found, wanted, strict=True))
    return *results, gradient if for_after else None


#: Without `moments` there is no `bias`, and `weight` may have a row for each image.
fused_norm = KernelOp(
    "_normalise",
    f"({_OPERANDS}, Tensor? after, {_OPTIONS}) -> Tensor",
    cpu=_recorded("normalise"),
    fake=empty_like,
    setup_context=_setup_context,
    backward=_backward,
)
