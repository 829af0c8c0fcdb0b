"""Inference with a weight that never changes, and so is packed only once."""

from typing import Any

import torch
from torch import Tensor

from mlfast.ops.backends import on_gpu, runs_kernel
from mlfast.ops.conv import paths
from mlfast.ops.conv.arguments import Options
from mlfast.ops.conv.cost import kernel_wins, suits_winograd
from mlfast.ops.conv.fused import empty_outputs, make_plan
from mlfast.ops.registry import needs_gradient


class PreparedWeight:
    """A private weight and bias, with whatever packed forms of them have been needed."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        # The weight's layout sets that of the results.
        self.weight, self.bias = weight.clone(memory_format=torch.channels_last), bias
        self._for_kernels: Any = None
        self._for_onednn: Tensor | None = None

    def convolve(self, input: Tensor, residual: Tensor | None, options: Options) -> Tensor:
        """Like `paths.convolve`, and channels-last."""
        weight, bias = self.weight, self.bias
        is_plain = input.ndim == 4 and options.extra_padding == (0, 0)
        if not is_plain or on_gpu(input) or needs_gradient(input, residual):
            return paths.convolve("conv2d", input, weight, bias, residual, options)
        wins = kernel_wins(input, weight, options, is_prepared=True)
        if runs_kernel(
            "frozen conv2d", input, residual, wins=wins, obstacle=paths.obstacle(input, options)
        ):
            return self._with_kernels(input, residual, options)
        if (
            input.is_cpu
            and input.dtype == torch.float32
            and input.numel()
            and torch.backends.mkldnn.is_available()
        ):
            return paths.activate(self._with_onednn(input, options), residual, options)
        return paths.reference(input, weight, bias, residual, options)

    def _with_kernels(self, input: Tensor, residual: Tensor | None, options: Options) -> Tensor:
        from mlfast.kernels.cpu.conv import passes

        activation = paths.fused_activation(options)
        settings = options.stride, options.padding, activation, suits_winograd(self.weight, options)
        plan = make_plan(input, self.weight, *settings)
        if self._for_kernels is None:
            self._for_kernels = passes.prepare(self.weight, plan)
        out, mask = empty_outputs(input, self.weight, None, None, *settings, False)
        # The dispatcher, which this call skips, would resolve a lazily negated view.
        input, residual = input.resolve_neg(), None if residual is None else residual.resolve_neg()
        passes.forward(input, self._for_kernels, self.bias, residual, plan, out, mask)
        return paths.pool(out, options) if activation == "relu" else out

    def _with_onednn(self, input: Tensor, options: Options) -> Tensor:
        geometry = options.padding, options.stride, options.dilation, options.groups
        if self._for_onednn is None:
            self._for_onednn = torch.ops.mkldnn._reorder_convolution_weight(
                self.weight, *geometry, input.shape
            )
        # Its fused ReLU would turn NaN into 0.
        return torch.ops.mkldnn._convolution_pointwise(
            input, self._for_onednn, self.bias, *geometry, "none", [], ""
        )
