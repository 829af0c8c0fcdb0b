"""`fuse`: a trainable model on our ops.

No `forward` is traced or replaced. Convolutions get a faster implementation of the same function,
and `nn.Sequential`, whose data flow is known, fuses neighbours. It looks at them on every call, so
hooks, edits and slices made later need no attention.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from mlfast import ops
from mlfast.nn.cloning import Mixin, Model, clone, keeps_its_class, mix_in
from mlfast.nn.layers import conv_arguments
from mlfast.nn.patterns import has_global_hooks, is_stock, pooling_of
from mlfast.ops.backends import on_gpu
from mlfast.ops.checks import is_dense

_CONV_AXES = {nn.Conv1d: 1, nn.Conv2d: 2}


class FastConv2d(Mixin):
    """Runs an `nn.Conv2d` through `ops.conv2d`."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not isinstance(input, Tensor) or not input.is_floating_point():  # traced, or complex
            return super()._conv_forward(input, weight, bias)  # type: ignore[misc]
        return ops.conv2d(*conv_arguments(self, input, weight, bias))


def fusible_run(layers: Sequence[nn.Module]) -> tuple[int, dict[str, Any]]:
    """How many of the first `layers` make one op, and that op's pooling."""
    if len(layers) < 2 or not is_stock(layers[1], nn.ReLU) or has_global_hooks():
        return 1, {}
    for kind, axes in _CONV_AXES.items():
        if is_stock(layers[0], kind):
            pooling = pooling_of(layers[2], axes) if len(layers) > 2 else {}
            return 3 if pooling else 2, pooling
    return 2 if is_stock(layers[0], nn.Linear) else 1, {}


def _with_relu(layer: Any, input: Tensor, pooling: dict[str, Any]) -> Tensor:
    if isinstance(layer, nn.Linear):
        # The op refuses sparse tensors, and `use_backend` on a GPU, where it has no kernel.
        if on_gpu(input) or not (is_dense(input) and is_dense(layer.weight)):
            return layer(input).relu_()
        return ops.linear_relu(input, layer.weight, layer.bias)
    op = ops.conv1d_relu if isinstance(layer, nn.Conv1d) else ops.conv2d_relu
    return op(*conv_arguments(layer, input, layer.weight, layer.bias), **pooling)


class FusedSequential(Mixin):
    """Runs an `nn.Sequential` with conv, ReLU and pool, or linear and ReLU, as one op."""

    def forward(self: Any, input: Any) -> Any:
        layers = list(self)
        while layers:
            count, pooling = fusible_run(layers) if isinstance(input, Tensor) else (1, {})
            input = layers[0](input) if count == 1 else _with_relu(layers[0], input, pooling)
            layers = layers[count:]
        return input


def fast_mixin(module: nn.Module) -> type[Mixin] | None:
    """What `fuse` mixes in to `module`."""
    kind = type(module)
    if keeps_its_class(module):
        return None
    if isinstance(module, nn.Conv2d) and kind._conv_forward is nn.Conv2d._conv_forward:  # type: ignore[attr-defined]
        return FastConv2d
    return FusedSequential if kind.forward is nn.Sequential.forward else None


def fuse(model: Model) -> Model:
    """Return a model that computes the same function on mlfast's ops, for training or inference.

    It shares `model`'s parameters and buffers, and has its state_dict keys, methods, attributes and
    hooks. `model` is not changed. See `fusion_report` for what was fused.

    Examples
    --------
    >>> model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2))
    >>> fuse(model)[0].weight is model[0].weight
    True
    """
    fused = clone(model)
    for module in fused.modules():
        if mixin := fast_mixin(module):
            mix_in(mixin, module)
    return fused
