"""Fully connected networks."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from mlfast import plots
from mlfast.kernels.cpu.mlp import recipe as terms
from mlfast.models.arguments import check_choice, check_dropout, check_widths
from mlfast.nn.fuse import fuse, is_stock
from mlfast.ops.checks import check_count
from mlfast.ops.dispatch.internals import has_global_hooks
from mlfast.ops.mlp import Job, Stack, Steps, fused_steps

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}
_TERMS = {nn.ReLU: terms.RELU, nn.Sigmoid: terms.SIGMOID, nn.Tanh: terms.TANH}
_ALTERED = "the model has hooks, or is not as it was constructed"


def dense_layers(widths: Sequence[int], activation: str, dropout: float) -> nn.Sequential:
    """Linear layers between these widths, with an activation and dropout after all but the last."""
    layers = nn.Sequential()
    for pair in itertools.pairwise(widths):
        if layers:
            layers.extend([_ACTIVATIONS[activation](), *[nn.Dropout(dropout)] * (dropout > 0)])
        layers.append(nn.Linear(*pair))
    return fuse(layers)


def _as_stack(layers: list[Any]) -> Stack | None:
    """The layers as the fused step takes them, if they are still as `dense_layers` makes them."""
    has_dropout = len(layers) > 2 and isinstance(layers[2], nn.Dropout)
    dropout = float(layers[2].p) if has_dropout else 0.0
    activation = next((k for k in _TERMS if len(layers) > 1 and isinstance(layers[1], k)), nn.ReLU)
    period = [nn.Linear, activation, *[nn.Dropout] * has_dropout]
    linears, dropouts = layers[:: len(period)], layers[2::3] if has_dropout else []
    is_plain = (
        len(layers) % len(period) == 1
        and all(map(is_stock, layers, itertools.cycle(period)))
        and all(linear.bias is not None for linear in linears)
        and all(layer.training and layer.p == dropout < 1 for layer in dropouts)
    )
    if not is_plain:
        return None
    parameters = [p for linear in linears for p in (linear.weight, linear.bias)]
    return Stack(parameters, _TERMS[activation], dropout, None)


def _fused_steps(model: nn.Module, kind: type, stack: Stack | None, job: Job) -> Steps | None:
    if stack is None or not is_stock(model, kind) or has_global_hooks():
        stack = Stack(list(model.parameters()), terms.RELU, 0.0, _ALTERED)
    return fused_steps(stack, job)


def _flattened(x: Tensor, in_features: int) -> Tensor:
    if x.ndim == 0 or math.prod(x.shape[1:]) != in_features:
        raise ValueError(
            f"x must be (batch, ...) with {in_features} values in each row, got {tuple(x.shape)}"
        )
    return x if x.ndim == 2 else x.reshape(x.shape[0], in_features)


class LogisticRegression(nn.Linear):
    """One linear layer on the flattened input: softmax regression, or binary for one class.

    Examples
    --------
    >>> import torch
    >>> LogisticRegression(784, 10)(torch.rand(5, 1, 28, 28)).shape
    torch.Size([5, 10])
    """

    def __init__(self, in_features: int, n_classes: int) -> None:
        super().__init__(
            check_count("in_features", in_features, 1), check_count("n_classes", n_classes, 1)
        )
        self.config = {"in_features": self.in_features, "n_classes": self.out_features}

    def reset_parameters(self) -> None:
        """Start from zero. The loss is convex, and noise would stay on features that never vary."""
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        """Return the logits."""
        return super().forward(_flattened(input, self.in_features))

    def plot_weights(self, shape: Sequence[int]) -> "Figure":
        """Show each class's weights as an image of `shape`, ([channels,] height, width)."""
        return plots.images(self.weight, shape, "weights by class")

    def fused_steps(self, job: Job) -> Steps | None:
        """What `Trainer` runs in place of autograd, where that makes no difference."""
        stack = Stack([self.weight, self.bias], terms.IDENTITY, 0.0, None)
        return _fused_steps(self, LogisticRegression, None if self.bias is None else stack, job)


class MLP(nn.Module):
    """A multilayer perceptron on the flattened input.

    Parameters
    ----------
    in_features : int
    hidden : int or sequence of int
        The widths of the hidden layers.
    n_classes : int
        The logits to output or, for a regression, the values.
    activation : {"relu", "sigmoid", "tanh"}
    dropout : float
        The share of the hidden units that training sets to 0.

    Examples
    --------
    >>> import torch
    >>> MLP(784, (128, 64), 10)(torch.rand(5, 1, 28, 28)).shape
    torch.Size([5, 10])
    """

    def __init__(
        self,
        in_features: int,
        hidden: int | Sequence[int],
        n_classes: int,
        *,
        activation: str = "relu",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.in_features = check_count("in_features", in_features, 1)
        hidden, n_classes = check_widths("hidden", hidden), check_count("n_classes", n_classes, 1)
        activation = check_choice("activation", activation, _ACTIVATIONS)
        self.config = {
            "in_features": self.in_features,
            "hidden": hidden,
            "n_classes": n_classes,
            "activation": activation,
            "dropout": (dropout := check_dropout(dropout)),
        }
        self.layers = dense_layers([self.in_features, *hidden, n_classes], activation, dropout)

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits."""
        return self.layers(_flattened(x, self.in_features))

    def fused_steps(self, job: Job) -> Steps | None:
        """What `Trainer` runs in place of autograd, where that makes no difference."""
        stack = _as_stack(list(self.layers)) if is_stock(self.layers, nn.Sequential) else None
        return _fused_steps(self, MLP, stack, job)
