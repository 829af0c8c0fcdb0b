"""The kernel ops behind the convolutions, with their fake and autograd rules.

The forward op also returns a mask of the members of each pooling window that receive gradient. So
the activation before pooling is never stored, and the output may be changed in place.
"""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.nn.grad import conv2d_input, conv2d_weight

from mlfast.kernels.sizes import round_up
from mlfast.ops.backends import on_gpu
from mlfast.ops.conv.arguments import Pair, output_length
from mlfast.ops.precision import allows_tf32
from mlfast.ops.registry import kernel_op

if TYPE_CHECKING:
    from mlfast.kernels.cpu.conv.passes import Plan
    from mlfast.kernels.gpu.conv.passes import Plan as GpuPlan

_OPTIONS = "int[2] stride, int[2] padding, str activation, bool winograd"
_THICK = 16  # input channels, whose weights take several tiles of a GPU kernel


def _convolution_size(input: Tensor, weight: Tensor, stride: Pair, padding: Pair) -> Pair:
    return (
        output_length(input.shape[2], weight.shape[2] - 1, stride[0], 2 * padding[0]),
        output_length(input.shape[3], weight.shape[3] - 1, stride[1], 2 * padding[1]),
    )


def _is_channels_last(tensor: Tensor) -> bool:
    """torch's `suggest_memory_format`, which is slow in Python, and so is asked only in doubt."""
    _, channel_stride, _, column_stride = tensor.stride()
    if channel_stride > column_stride:
        return False
    if min(tensor.shape) > 1 and tensor.is_contiguous(memory_format=torch.channels_last):
        return True
    return suggest_memory_format(tensor) == torch.channels_last


def _empty_like_torch(shape: tuple[int, ...], input: Tensor, weight: Tensor) -> Tensor:
    """A new tensor in the memory format that torch's convolution gives its results."""
    channels_last = _is_channels_last(weight) or _is_channels_last(input)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=layout)


def make_plan(
    input: Tensor, weight: Tensor, stride: Pair, padding: Pair, activation: str, winograd: bool
) -> "Plan":
    """Put the kernel ops' options in the CPU kernels' form."""
    from mlfast.kernels.cpu.conv.passes import Geometry, Plan

    geometry = Geometry(
        (weight.shape[2], weight.shape[3]), (stride[0], stride[1]), (padding[0], padding[1])
    )
    return Plan(geometry, _convolution_size(input, weight, stride, padding), activation, winograd)


def _gpu_plan(
    input: Tensor, weight: Tensor, stride: Pair, padding: Pair, activation: str, *_: bool
) -> "GpuPlan":
    from mlfast.kernels.gpu.conv.passes import Plan

    size = _convolution_size(input, weight, stride, padding)
    return Plan(stride, padding, size, activation, input.dtype == torch.float32 and allows_tf32())


def _mask_channels(channels: int, input: Tensor) -> int:
    if on_gpu(input):
        return channels
    from mlfast.kernels.cpu.target import lane_count

    return round_up(channels, lane_count(input.dtype))


def empty_outputs(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Pair,
    padding: Pair,
    activation: str,
    winograd: bool,
    keep_mask: bool,
) -> tuple[Tensor, Tensor]:
    """Allocate the forward op's output and mask."""
    window = 2 if activation in ("max", "avg") else 1
    rows, columns = (size // window for size in _convolution_size(input, weight, stride, padding))
    images, channels = input.shape[0], weight.shape[0]
    mask_shape = images if keep_mask else 0, rows, columns, _mask_channels(channels, input)
    out = _empty_like_torch((images, channels, rows, columns), input, weight)
    return out, input.new_empty(mask_shape, dtype=torch.uint8)


def _forward_cpu(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.cpu.conv import passes

    out, mask = empty_outputs(input, weight, bias, residual, *options)
    passes.forward(
        input, weight, bias, residual, make_plan(input, weight, *options[:-1]), out, mask
    )
    return out, mask


def _forward_gpu(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.gpu.conv import passes

    out, mask = empty_outputs(input, weight, bias, residual, *options)
    passes.forward(input, weight, bias, residual, _gpu_plan(input, weight, *options), out, mask)
    return out, mask


def _input_gradient_fake(
    gradient: Tensor, mask: Tensor, input: Tensor, weight: Tensor, *_: Any
) -> Tensor:
    return _empty_like_torch(input.shape, input, weight)


def _input_gradient_cpu(
    gradient: Tensor, mask: Tensor, input: Tensor, weight: Tensor, *options: Any
) -> Tensor:
    from mlfast.kernels.cpu.conv import passes

    out = _input_gradient_fake(gradient, mask, input, weight)
    passes.input_gradient(gradient, mask, weight, make_plan(input, weight, *options), out)
    return out


def _input_gradient_gpu(
    d_sums: Tensor, mask: Tensor, input: Tensor, weight: Tensor, *options: Any
) -> Tensor:
    """Takes no activation: `_backward` has passed the gradient through it."""
    from mlfast.kernels.gpu.conv import passes

    out = _input_gradient_fake(d_sums, mask, input, weight)
    passes.input_gradient(d_sums, weight, _gpu_plan(input, weight, *options), out)
    return out


def _parameter_gradients_fake(
    gradient: Tensor, mask: Tensor, input: Tensor, weight: Tensor, *_: Any
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(weight), weight.new_empty(weight.shape[0])


def _parameter_gradients_cpu(
    gradient: Tensor, mask: Tensor, input: Tensor, weight: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.cpu.conv import passes

    out = _parameter_gradients_fake(gradient, mask, input, weight)
    passes.parameter_gradients(
        gradient, mask, input, weight, make_plan(input, weight, *options), *out
    )
    return out


def _parameter_gradients_gpu(
    gradient: Tensor, mask: Tensor, input: Tensor, weight: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.gpu.conv import passes

    out = _parameter_gradients_fake(gradient, mask, input, weight)
    passes.parameter_gradients(gradient, mask, input, _gpu_plan(input, weight, *options), *out)
    return out


def _stored_gradient_fake(gradient: Tensor, mask: Tensor, activation: str, size: Pair) -> Tensor:
    return gradient.new_empty(gradient.shape[0], *size, gradient.shape[1]).permute(0, 3, 1, 2)


def _stored_gradient_gpu(gradient: Tensor, mask: Tensor, activation: str, size: Pair) -> Tensor:
    from mlfast.kernels.gpu.conv import passes

    out = _stored_gradient_fake(gradient, mask, activation, size)
    passes.gradient_of_sums(gradient, mask, activation, out)
    return out


_GRADIENT_ARGUMENTS = f"(Tensor gradient, Tensor mask, Tensor input, Tensor weight, {_OPTIONS})"
_input_gradient = kernel_op(
    "_convolution_input_gradient",
    f"{_GRADIENT_ARGUMENTS} -> Tensor",
    cpu=_input_gradient_cpu,
    gpu=_input_gradient_gpu,
    fake=_input_gradient_fake,
)
_parameter_gradients = kernel_op(
    "_convolution_parameter_gradients",
    f"{_GRADIENT_ARGUMENTS} -> (Tensor, Tensor)",
    cpu=_parameter_gradients_cpu,
    gpu=_parameter_gradients_gpu,
    fake=_parameter_gradients_fake,
)
_stored_gradient_of_sums = kernel_op(
    "_convolution_gradient_of_sums",
    "(Tensor gradient, Tensor mask, str activation, SymInt[2] size) -> Tensor",
    gpu=_stored_gradient_gpu,
    fake=_stored_gradient_fake,
)


def _gradient_of_sums(gradient: Tensor, mask: Tensor, activation: str, size: Pair) -> Tensor:
    """Pass `gradient` back through pooling and ReLU, in plain torch."""
    if activation == "none":
        return gradient
    codes = mask[..., : gradient.shape[1]].permute(0, 3, 1, 2)
    if activation == "relu":
        return torch.where(codes != 0, gradient, 0)
    bits = 1 << torch.arange(4, dtype=torch.uint8, device=mask.device).view(2, 2)
    passes = codes[:, :, :, None, :, None] & bits[:, None] != 0
    share = gradient / 4 if activation == "avg" else gradient
    windows = torch.where(passes, share[:, :, :, None, :, None], 0)
    covered = windows.reshape(*gradient.shape[:2], size[0] // 2 * 2, size[1] // 2 * 2)
    return F.pad(covered, (0, size[1] % 2, 0, size[0] % 2))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:2])
    ctx.options = inputs[4:-1]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return (None,) * 9
    mask, input, weight = ctx.saved_tensors
    stride, padding, activation, winograd = ctx.options
    for_input, for_weight, for_bias, for_residual = ctx.needs_input_grad[:4]
    is_final = not torch.is_grad_enabled()  # else this pass is itself being differentiated
    has_unit_stride = stride[0] == stride[1] == 1
    size = _convolution_size(input, weight, stride, padding)

    # On a GPU it pays to store the gradient of the sums, unless it is read about once.
    is_reread = for_input or for_residual or input.shape[1] >= _THICK
    if on_gpu(input) and is_final and is_reread and activation != "none":
        gradient, activation = _stored_gradient_of_sums(gradient, mask, activation, size), "none"
    options = stride, padding, activation, winograd

    d_input = d_weight = d_bias = d_sums = None
    if for_residual or not is_final or (for_input and not has_unit_stride):
        d_sums = _gradient_of_sums(gradient, mask, activation, size)
    if for_input and has_unit_stride and is_final:
        d_input = _input_gradient(gradient, mask, input, weight, *options)
    elif for_input:
        d_input = conv2d_input(input.shape, weight, d_sums, stride, padding)
    if (for_weight or for_bias) and is_final:
        d_weight, d_bias = _parameter_gradients(gradient, mask, input, weight, *options)
    elif (for_weight or for_bias) and d_sums is not None:
        d_weight = conv2d_weight(input, weight.shape, d_sums, stride, padding)
        d_bias = d_sums.sum((0, 2, 3))
    return (
        d_input,
        d_weight,
        d_bias if for_bias else None,
        d_sums if for_residual else None,
        *[None] * 5,
    )


fused_convolution = kernel_op(
    "_convolution",
    f"(Tensor input, Tensor weight, Tensor? bias, Tensor? residual, {_OPTIONS}, bool keep_mask)"
    " -> (Tensor, Tensor)",
    cpu=_forward_cpu,
    gpu=_forward_gpu,
    fake=empty_outputs,
    setup_context=_setup_context,
    backward=_backward,
)
