"""The kernel ops on a GPU: torch's tensors and options, as the Triton kernels take them."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input

from mlfast.kernels.epilogue import IDENTITY, RELU, Epilogue, Pool
from mlfast.ops.conv.arguments import Geometry, Options, image_shape
from mlfast.ops.conv.results import Wanted, empty_gradients, empty_outputs
from mlfast.ops.precision import allows_tf32, autocast_dtype

if TYPE_CHECKING:
    from mlfast.kernels.gpu.conv.passes import Plan

DTYPES = torch.float32, torch.float16, torch.bfloat16

_MOST_PIXELS = 1 << 30  # the kernels number them in 32 bits; offsets have 64
_THICK = 16  # input channels, whose weights take several tiles of a kernel


def obstacle(input: Tensor, residual: Tensor | None, options: Options) -> str | None:
    """Why the Triton kernels cannot serve this call, if they cannot."""
    if residual is not None and residual.dtype != autocast_dtype(input):
        return "the residual's dtype is not the convolution's"
    images, _, *size = image_shape(input, options.axes)
    for rows, columns in (size, options.size):
        if images * rows * columns > _MOST_PIXELS:
            return "it has too many pixels"
    geometry = options.geometry
    if geometry.groups > 1 or geometry.dilation != (1, 1):
        return "it has groups or dilation"
    return "it is transposed" if geometry.is_transposed else None


def _plan(input: Tensor, weight: Tensor, geometry: Geometry, relu: bool, pool: int) -> "Plan":
    from mlfast.kernels.gpu.conv.passes import Plan

    size = geometry.out_size(input.shape[2:], weight.shape[2:])
    epilogue = Epilogue(RELU if relu else IDENTITY, pool=Pool(pool))
    uses_tf32 = input.dtype == torch.float32 and allows_tf32()
    return Plan(geometry.stride, geometry.padding, size, epilogue, uses_tf32)


def forward(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    """`_convolution`."""
    from mlfast.kernels.gpu.conv import passes

    out, mask = empty_outputs(input, weight, bias, residual, *options)
    *fields, relu, pool, _ = options
    plan = _plan(input, weight, Geometry(*fields), relu, pool)
    passes.forward(input, weight, bias, residual, plan, out, mask)
    return out, mask


def gradients(
    gradient: Tensor, mask: Tensor, input: Tensor, weight: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    """`_convolution_gradients`."""
    from mlfast.kernels.gpu.conv import passes

    d_input, d_weight, d_bias, d_residual = empty_gradients(gradient, mask, input, weight, *options)
    *fields, pool, flags = options
    geometry, wanted, (images, filters, _, _) = Geometry(*fields), Wanted(*flags), gradient.shape
    plan = _plan(input, weight, geometry, len(mask) > 0, pool)
    # It pays to store the gradient of the sums, unless it is read about once.
    if len(mask) > 0 and (wanted.input or wanted.residual or input.shape[1] >= _THICK):
        d_sums = d_residual  # which it equals, but the passes below read it best by pixel
        if not (wanted.residual and d_residual.stride(1) == 1):
            d_sums = gradient.new_empty(images, *plan.size, filters).permute(0, 3, 1, 2)
        passes.gradient_of_sums(gradient, mask, plan, d_sums)
        gradient, plan = d_sums, plan._replace(epilogue=Epilogue())
    if wanted.residual and gradient is not d_residual:
        d_residual.copy_(gradient)
    if wanted.input and tuple(geometry.stride) == (1, 1):
        passes.input_gradient(gradient, weight, plan, d_input)
    elif wanted.input:
        d_input.copy_(
            conv2d_input(input.shape, weight, gradient, geometry.stride, geometry.padding)
        )
    if wanted.weight or wanted.bias:
        bias = d_bias if wanted.bias else weight.new_empty(filters)
        passes.parameter_gradients(gradient, mask, input, plan, d_weight, bias)
    return d_input, d_weight, d_bias, d_residual
