"""The kernel ops behind the convolutions, with their fake and autograd rules.

The forward op also returns a mask of the members of each pooling window that receive gradient. So
the activation before pooling is never stored, and the output may be changed in place.
"""

from typing import Any

import torch
from torch import Tensor

from mlfast.ops.conv import gpu
from mlfast.ops.conv.arguments import Geometry
from mlfast.ops.conv.reference import gradient_of_sums
from mlfast.ops.conv.results import Wanted, empty_gradients, empty_outputs
from mlfast.ops.dispatch.plans import Plan
from mlfast.ops.dispatch.registry import KernelOp, unplanned

_GEOMETRY = (
    "int[2] stride, int[2] padding, int[2] dilation, bool transposed, int[2] output_padding, "
    "int groups"
)
_TENSORS = 4  # the input, the weight, the bias and the residual


def _plan_forward(*arguments: Any) -> Plan:
    from mlfast.kernels.cpu.recording import Recording
    from mlfast.ops.conv import cpu

    return Recording(cpu.forward, *arguments)


def _plan_gradients(*arguments: Any) -> Plan:
    from mlfast.kernels.cpu.recording import Recording
    from mlfast.ops.conv import cpu

    return Recording(cpu.gradients, *arguments)


_gradients = KernelOp(
    "_convolution_gradients",
    f"(Tensor gradient, Tensor mask, Tensor input, Tensor weight, {_GEOMETRY}, int pool, "
    "bool[4] wanted) -> (Tensor, Tensor, Tensor, Tensor)",
    cpu=_plan_gradients,
    gpu=unplanned(gpu.gradients),
    fake=empty_gradients,
)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:2])
    *geometry, _, ctx.pool, _ = inputs[_TENSORS:]
    ctx.geometry = Geometry(*geometry)
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return ()
    (mask, input, weight), geometry = ctx.saved_tensors, ctx.geometry
    wanted = Wanted(*ctx.needs_input_grad[:_TENSORS])
    if torch.is_grad_enabled():  # this pass is itself being differentiated
        size = geometry.out_size(input.shape[2:], weight.shape[2:])
        d_sums, bias_shape = gradient_of_sums(gradient, mask, ctx.pool, size), [gradient.shape[1]]
        operands = d_sums, input, weight, bias_shape
        found = *torch.ops.aten.convolution_backward(*operands, *geometry, wanted[:3]), d_sums
    else:
        found = _gradients(gradient, mask, input, weight, *geometry, ctx.pool, wanted, ctx.backend)
    return tuple(
        result if is_wanted else None for result, is_wanted in zip(found, wanted, strict=True)
    )


fused_convolution = KernelOp(
    "_convolution",
    f"(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, {_GEOMETRY}, bool relu, "
    "int pool, bool keep_mask) -> (Tensor, Tensor)",
    cpu=_plan_forward,
    gpu=unplanned(gpu.forward),
    fake=empty_outputs,
    setup_context=_setup_context,
    backward=_backward,
)
