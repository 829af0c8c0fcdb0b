"""Plans a checked convolution: for our kernels on either device, or for torch."""

import operator
from typing import Any

from torch import Tensor

from mlfast.kernels.epilogue import Pool
from mlfast.ops.conv import cost, cudnn, gpu
from mlfast.ops.conv.arguments import Options, image_shape
from mlfast.ops.conv.cudnn import Tensors
from mlfast.ops.conv.fused import fused_convolution
from mlfast.ops.conv.reference import pooled, reference, with_extra_padding
from mlfast.ops.dispatch.backends import choose_kernel, has_open_sizes, on_gpu
from mlfast.ops.dispatch.internals import is_transformed
from mlfast.ops.dispatch.plans import Plan
from mlfast.ops.dispatch.registry import needs_gradient
from mlfast.ops.precision import autocast_dtype, autocast_obstacle, is_autocast

_FUSED_WINDOW = 2, 2


def _as_images(tensor: Tensor, axes: int, rank: int) -> Tensor:
    """Add the axes that a signal or a single input lacks."""
    if axes == 1:  # as in torch, whose signals come out contiguous
        tensor = tensor.contiguous().unsqueeze(-2)
    return tensor if rank == axes + 2 else tensor[None]


def _fused_pool(options: Options) -> Pool:
    return options.pool if options.pool_size == _FUSED_WINDOW else Pool.NONE


def _with_kernels(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    options: Options,
    backend: str = "triton",
) -> Tensor:
    if backend == "triton" and is_autocast(input):
        dtype = autocast_dtype(input)
        input, weight = input.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    axes, rank, geometry = options.axes, input.ndim, options.geometry
    pool = _fused_pool(options)
    out, _ = fused_convolution(
        _as_images(with_extra_padding(input, options), axes, rank),
        _as_images(weight, axes, axes + 2),
        None if bias is None else bias.contiguous(),
        None if residual is None else _as_images(residual, axes, rank),
        *geometry[:4],
        geometry.extra if geometry.is_transposed else (0, 0),
        geometry.groups,
        options.relu,
        int(pool),
        options.relu and needs_gradient(input, weight, bias, residual),
        backend,
    )
    out = out if axes == 2 else out.squeeze(2)
    out = out if rank == axes + 2 else out[0]
    return pooled(out, options) if pool == Pool.NONE else out


def _cpu_kernels_win(tensors: Tensors, options: Options) -> bool:
    input, weight, *_ = tensors
    if has_open_sizes(input) or has_open_sizes(weight):  # a choice by size would narrow them
        return True
    shapes = image_shape(input, options.axes), image_shape(weight, options.axes)
    is_planar = options.axes == 1 or (input.stride(-3) != 1 and weight.stride(1) != 1)
    needs = needs_gradient(input), needs_gradient(*tensors[1:3])
    pool = int(_fused_pool(options))
    is_masked = bool(pool) or (options.relu and any(needs))
    # The compiler passes on only plain tuples, and `index` makes it fix an option's value.
    geometry = tuple(
        tuple(map(operator.index, x)) if isinstance(x, tuple) else operator.index(x)
        for x in options.geometry
    )
    return cost.kernels_win(
        geometry, input.dtype, shapes[0], shapes[1], bool(is_planar), is_masked, pool, *needs
    )


def _choose_backend(tensors: Tensors, options: Options) -> str | None:
    op = f"conv{options.axes}d"
    if is_transformed():  # nor may an export's sizes be looked at
        return choose_kernel(op, *tensors, gpu="triton")
    if not on_gpu(tensors[0]):
        wins, obstacle = lambda: _cpu_kernels_win(tensors, options), autocast_obstacle(tensors[0])
        return choose_kernel(op, *tensors, wins=wins, obstacle=obstacle)
    return choose_kernel(
        op,
        *tensors,
        wins=cudnn.triton_wins(_with_kernels, reference, tensors, options),
        obstacle=gpu.obstacle(tensors[0], tensors[3], options),
        gpu="triton",
        gpu_dtypes=gpu.DTYPES,
    )


def plan_convolution(tensors: Tensors, options: Options) -> Plan:
    """The plan takes the input, the weight, the bias and the residual first."""
    backend = _choose_backend(tensors, options)

    def run(input: Tensor, weight: Tensor, bias: Any, residual: Any, *_: Any) -> Tensor:
        if backend is None:
            return reference(input, weight, bias, residual, options)
        return _with_kernels(input, weight, bias, residual, options, backend)

    return run
