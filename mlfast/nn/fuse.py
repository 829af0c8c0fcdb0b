"""`fuse`: a trainable model on our ops.

No `forward` is traced or replaced. Convolutions get a faster implementation of the same function,
and `nn.Sequential`, whose data flow is known, fuses neighbours. It looks at them on every call, so
hooks, edits and slices made later need no attention.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from mlfast import ops
from mlfast.graph import chains, eager
from mlfast.graph.operations import Chain, Operation
from mlfast.graph.patterns import BY_LAYER
from mlfast.nn.cloning import Mixin, Model, clone, keeps_its_class, mix_in, original_class
from mlfast.nn.layers import conv_arguments
from mlfast.ops.dispatch.internals import has_global_hooks, has_hooks, has_own_convolution


class FastConv(Mixin):
    """Runs an `nn.Conv1d` or an `nn.Conv2d` through our op."""

    def is_ours(self, input: Tensor) -> bool:
        """Not while it is traced by fx, nor for complex numbers."""
        return isinstance(input, Tensor) and input.is_floating_point()

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self.is_ours(input):
            return super()._conv_forward(input, weight, bias)  # type: ignore[misc]
        convolve = ops.conv1d if isinstance(self, nn.Conv1d) else ops.conv2d
        return convolve(*conv_arguments(self, input, weight, bias))


def has_stock_convolution(module: nn.Module) -> bool:
    """Whether `FastConv` would keep its function."""
    kinds = [kind for kind in (nn.Conv1d, nn.Conv2d) if isinstance(module, kind)]
    return bool(kinds) and not has_own_convolution(original_class(module), kinds[0])


def is_watched(module: nn.Module) -> bool:
    """Whether skipping this module's call could be noticed: it has hooks, or a patched forward."""
    return has_hooks(module) or "forward" in vars(module)


def is_stock(module: Any, *kinds: type) -> bool:
    """Whether calling `module` does just what a class of one of these kinds does with its weights."""
    return original_class(module) in kinds and not (is_watched(module) or is_parametrized(module))


def _read(layer: nn.Module, input: Any) -> Operation | None:
    """With a stand-in for each weight, which a parametrization would work out anew when asked."""
    pattern = BY_LAYER.get(original_class(layer))
    if pattern is None or is_watched(layer):
        return None
    return pattern.read(input, *(vars(layer).get(name) for name in pattern.attributes))


def fusible_run(layers: Sequence[nn.Module]) -> tuple[int, Chain | None]:
    """How many of the first `layers` make one op, and their chain without its tensors."""
    found: tuple[int, Chain | None] = 1, None
    chain = None if has_global_hooks() else chains.begin(_read(layers[0], None))
    for count, layer in enumerate(layers[1:], 2):
        chain = chain and chains.extend(chain, _read(layer, None))
        if chain is None:
            break
        if eager.is_one_op(chain):
            found = count, chain
    return found


def _run(chain: Chain, layer: Any, input: Tensor) -> Tensor:
    if isinstance(layer, nn.Linear):
        arguments = input, layer.weight, layer.bias
    else:
        arguments = conv_arguments(layer, input, layer.weight, layer.bias)
    return eager.run_chain(chain._replace(start=BY_LAYER[original_class(layer)].read(*arguments)))


class FusedSequential(Mixin):
    """Runs an `nn.Sequential` with conv, ReLU and pool, or linear and ReLU, as one op."""

    def forward(self: Any, input: Any) -> Any:
        layers = list(self)
        while layers:
            count, chain = fusible_run(layers) if isinstance(input, Tensor) else (1, None)
            input = layers[0](input) if chain is None else _run(chain, layers[0], input)
            layers = layers[count:]
        return input


def fast_mixin(module: nn.Module) -> type[Mixin] | None:
    """What `fuse` mixes in to `module`."""
    if keeps_its_class(module):
        return None
    if has_stock_convolution(module):
        return FastConv
    return FusedSequential if type(module).forward is nn.Sequential.forward else None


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
