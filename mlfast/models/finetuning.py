"""Transfer learning."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from mlfast.models.mlp import LogisticRegression
from mlfast.ops.checks import check_count
from mlfast.training import frames
from mlfast.training.data import open_data
from mlfast.training.loop import Callback
from mlfast.training.losses import LOSSES
from mlfast.training.modes import evaluating
from mlfast.training.objective import Objective

_OUTPUT_ACTIVATIONS = (nn.Sigmoid, nn.Softmax, nn.LogSoftmax)


def _copy(backbone: nn.Module) -> nn.Module:
    """Pruning and `weight_norm` leave a computed weight on a layer, which `deepcopy` refuses."""
    attributes = (value for module in backbone.modules() for value in vars(module).values())
    computed = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(backbone, {id(value): value.detach().clone() for value in computed})


def _size(module: nn.Module) -> int:
    return len(list(module.parameters()))


def _stages(module: nn.Module, total: int) -> Iterator[nn.Module]:
    """The children that have parameters. One with over half of them all is divided in its turn."""
    for child in filter(_size, module.children()):
        if 2 * _size(child) > total and any(map(_size, child.children())):
            yield from _stages(child, total)
        else:
            yield child


def _last_linear(backbone: nn.Module) -> tuple[str, int]:
    layers = [
        (name, m) for name, m in backbone.named_modules() if isinstance(m, nn.Linear) and name
    ]
    if not layers:
        raise ValueError(
            "backbone has no Linear layer to replace: pass the in_features that it outputs"
        )
    return layers[-1][0], layers[-1][1].in_features


def _remove_head(backbone: nn.Module, name: str) -> None:
    """With the activation that may follow it, as the new head must give logits."""
    backbone.set_submodule(name, nn.Identity())
    parent = backbone.get_submodule(name.rpartition(".")[0])
    if isinstance(parent, nn.Sequential) and isinstance(parent[-1], _OUTPUT_ACTIVATIONS):
        parent[-1] = nn.Identity()


class _Pooled(nn.Module):
    """Features as they are if there are `width` of them, and otherwise each channel's mean."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, features: Tensor) -> Tensor:
        is_map = features.ndim > 2 and features.shape[1] == self.width
        return features.flatten(2).mean(2) if is_map else features.flatten(1)


class Transfer(nn.Module):
    """What `transfer` returns.

    Attributes
    ----------
    network : nn.Module
        The backbone's copy, with the head in it.
    stages : list of nn.Module
        The backbone's parts, in the order in which they thaw: from the head down.
    """

    def __init__(
        self, backbone: nn.Module, n_classes: int, in_features: int | None, lr_factor: float
    ) -> None:
        super().__init__()
        if not lr_factor >= 0:
            raise ValueError(f"lr_factor must not be negative, got {lr_factor}")
        if hasattr(backbone, "config"):
            self.config = {
                "backbone": _copy(backbone).to("meta"),
                "n_classes": n_classes,
                "in_features": in_features,
                "lr_factor": lr_factor,
            }
        self.lr_factor, self._is_checked, body = lr_factor, False, _copy(backbone)
        frames.remember(self, frames.names_of(backbone))
        if in_features is None:
            self.network, (self._head_name, in_features) = body, _last_linear(body)
            _remove_head(body, self._head_name)
        else:
            self.network = nn.Sequential(body, _Pooled(in_features), nn.Identity())
            self._head_name = "2"
        self.stages = list(_stages(body, _size(body)))[::-1] or [body]
        like = next(backbone.parameters(), torch.empty(0))
        head = LogisticRegression(in_features, n_classes).to(like.device, like.dtype)
        self.network.set_submodule(self._head_name, head)
        self.unfreeze(0)

    @property
    def head(self) -> Any:
        """The new `LogisticRegression`. Training it alone, on `features`, trains this model."""
        return self.network.get_submodule(self._head_name)

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits."""
        if not self._is_checked and not torch.compiler.is_compiling():
            self._check_head(x[:2])
        return self.network(x)

    def _check_head(self, x: Tensor) -> None:
        """Require that the network passes on the head's logits, or their `log_softmax`."""
        count = self.head.out_features
        logits = torch.linspace(-1, 1, count).to(self.head.bias).expand(len(x), -1)
        with self.head.register_forward_hook(lambda *_: logits.clone()), evaluating(self):
            out = self.network(x.clone())
        allowed = (logits, logits.log_softmax(1))[: min(count, 2)]
        self._is_checked = getattr(out, "shape", None) == logits.shape and any(
            out.to(logits).allclose(expected, atol=0.05) for expected in allowed
        )
        if not self._is_checked:
            raise ValueError(
                f"the backbone's last Linear layer, {self._head_name}, is not its head: remove "
                "what follows it, or pass in_features to put the head after the backbone's output"
            )

    def unfreeze(self, stages: int | None = None) -> Self:
        """Train the head and this many of `stages`, by default all, and freeze the rest."""
        count = len(self.stages) if stages is None else check_count("stages", stages, 0)
        for depth, parameters in enumerate(self._by_depth()):
            for parameter in parameters:
                parameter.requires_grad_(depth <= count)
        return self.train(self.training)

    def unfreezing(self, every: int = 1) -> Callback:
        """Return a callback for `Trainer` that thaws one more stage after `every` epochs."""
        check_count("every", every, 1)
        return lambda history: self.unfreeze(history.epochs // every)

    def train(self, mode: bool = True) -> Self:
        """Set the mode of the stages that are not frozen. All else is always evaluating."""
        self.training = mode
        self.network.eval()
        for stage, parameters in zip(self.stages, self._by_depth()[1:], strict=True):
            stage.train(mode and any(parameter.requires_grad for parameter in parameters))
        self.head.train(mode)
        return self

    def parameter_groups(self, lr: float) -> list[dict[str, Any]]:
        """For an optimiser: `lr` for the head, and `lr * lr_factor / k` for the k-th stage."""
        return [
            {"params": parameters, "lr": lr * self.lr_factor / depth if depth else lr}
            for depth, parameters in enumerate(self._by_depth())
        ]

    def features(self, data: Any, batch_size: int = 100) -> tuple[Tensor, Tensor]:
        """Return what the head receives for each row of `(x, y)` data, and the rows' `y`."""
        columns = Objective(self, LOSSES["mse"], None).examples  # which takes any targets
        data = frames.by_names(data, frames.names_of(self))
        opened = open_data(data, columns, check_count("batch_size", batch_size, 1), shuffle=False)
        features, targets, received = [], [], list[Tensor]()
        hook = self.head.register_forward_pre_hook(lambda _, inputs: received.extend(inputs))
        with hook, evaluating(self):
            for (x, y), _ in opened.batches():
                self(x)
                features.append(received[-1].flatten(1))
                targets.append(y)
                received.clear()
        return torch.cat(features), torch.cat(targets)

    def _by_depth(self) -> list[list[Tensor]]:
        """The head's parameters, then each stage's. The last stage takes those that are in none."""
        depths: dict[Tensor, int] = {}
        for depth, module in enumerate([self.head, *self.stages[:-1], self.network]):
            for parameter in module.parameters():
                if parameter.is_floating_point():
                    depths.setdefault(parameter, depth)
        return [[p for p in depths if depths[p] == depth] for depth in range(len(self.stages) + 1)]


def transfer(
    backbone: nn.Module, n_classes: int, *, in_features: int | None = None, lr_factor: float = 0.1
) -> Transfer:
    """Return a frozen copy of `backbone` with a new head. Its buffers are frozen too.

    Parameters
    ----------
    backbone : nn.Module
        A classifier, whose last Linear layer is replaced.
    n_classes : int
    in_features : int, optional
        For a backbone without a head: how many features it outputs, or how many channels, which
        are then averaged over positions.
    lr_factor : float
        Once thawed, the k-th stage below the head learns at `lr * lr_factor / k`.

    Examples
    --------
    >>> from mlfast.models import CNN
    >>> model = transfer(CNN((1, 28, 28), (8, 16), 32, 10), n_classes=3)
    >>> [name for name, p in model.named_parameters() if p.requires_grad]
    ['network.head.2.weight', 'network.head.2.bias']
    """
    return Transfer(backbone, n_classes, in_features, lr_factor)
