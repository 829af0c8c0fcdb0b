"""`freeze`: a snapshot of a model for inference.

The model's `forward` is captured whole, and runs on our compiler back end. Where it cannot be, it
runs as it is, and each submodule that it calls tries the same.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mlfast.graph.capture import Capture
from mlfast.graph.weights import Weights
from mlfast.kernels.precision import HIGHEST, check_precision
from mlfast.nn.cloning import CAPTURE, Mixin, clone, keeps_its_class, mix_in
from mlfast.nn.fuse import FastConv, has_stock_convolution
from mlfast.ops.dispatch.backends import has_open_sizes
from mlfast.ops.dispatch.internals import count_dispatch_modes, has_global_hooks, is_transformed
from mlfast.ops.precision import replaces_autocast


class Frozen(Mixin):
    """Runs a module as captured graphs."""

    def train(self: Any, mode: bool = True) -> Any:
        """A frozen model stays in evaluation mode."""
        return self

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        capture = vars(self).get(CAPTURE)  # a slice of a frozen Sequential has none
        if capture is None or _needs_own_operations(args, capture.precision):
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        return capture.run(self.original_class.forward, self, args, kwargs)


class FrozenConv(Frozen, FastConv):
    """A frozen stock convolution."""

    def is_ours(self, input: Tensor) -> bool:
        """torch's own is quicker to capture, but would tie a graph to a narrow range of sizes."""
        return super().is_ours(input) and has_open_sizes(input)


def _needs_own_operations(args: tuple[Any, ...], precision: str) -> bool:
    """Whether something watches, traces or casts each operation of this call."""
    return (
        is_transformed()
        or has_global_hooks()
        or bool(count_dispatch_modes())
        or (torch.is_autocast_enabled("cpu") and not replaces_autocast(precision))
        or torch.is_autocast_enabled("cuda")
        or any(isinstance(argument, torch.fx.Proxy) for argument in args)
    )


def _private(tensor: Tensor) -> Tensor:
    copied = tensor.detach().clone()
    return nn.Parameter(copied, requires_grad=False) if isinstance(tensor, nn.Parameter) else copied


def freeze[Model: nn.Module](model: Model, *, precision: str = HIGHEST) -> Model:
    """Return a snapshot of `model.eval()` that runs as fast as mlfast can make it.

    Its `forward` is captured by torch's compiler on the first call. Norms, residuals, activations
    and pooling then join their convolutions, weights are packed once, and the whole network runs
    without returning to Python. The snapshot has its own weights, which take no gradient. `model`
    is not changed. See `fusion_report` for what was fused.

    Parameters
    ----------
    precision : {"highest", "high"}
        "high" lets float32 layers on the CPU round their factors to 16-bit integers where that is
        faster. A layer then keeps about three digits.

    Examples
    --------
    >>> model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
    >>> freeze(model)(torch.rand(2, 3, 8, 8)).shape
    torch.Size([2, 16, 6, 6])
    """
    check_precision(precision)
    with torch.inference_mode(False):
        frozen = clone(model, _private)
    frozen.eval()
    weights = Weights()
    for module in frozen.modules():
        fewest_axes = 2 if module is frozen else 3  # a lone dense layer is not worth a graph
        has_product = any(parameter.ndim >= fewest_axes for parameter in module.parameters())
        if (has_product or module is frozen) and not keeps_its_class(module):
            mix_in(FrozenConv if has_stock_convolution(module) else Frozen, module)
            vars(module)[CAPTURE] = Capture(weights, precision) if has_product else None
    return frozen
