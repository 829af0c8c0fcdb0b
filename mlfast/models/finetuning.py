"""Transfer learning."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from mlfast.models import backbones
from mlfast.models.mlp import LogisticRegression
from mlfast.ops.checks import check_count
from mlfast.training import frames, labels, notes
from mlfast.training.calling import field, logits_of
from mlfast.training.data import open_data
from mlfast.training.loop import Callback
from mlfast.training.modes import evaluating
from mlfast.training.objective import Objective


class _Pooled(nn.Module):
    """Features as they are if there are `width` of them, and otherwise a mean over positions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, features: Any) -> Tensor:
        if not isinstance(features, Tensor):  # Hugging Face's, whose first token sums up the rest
            pooled, last = (field(features, key) for key in ("pooler_output", "last_hidden_state"))
            if pooled is None and last is None:
                raise TypeError(f"backbone must output features, got {type(features).__name__}")
            features = pooled if pooled is not None else last[:, 0] if last.ndim == 3 else last
        if features.ndim > 2 and features.shape[1] == self.width:
            return features.flatten(2).mean(2)
        is_channels_last = features.ndim > 2 and features.shape[-1] == self.width
        return features.flatten(1, -2).mean(1) if is_channels_last else features.flatten(1)


class _StandIn(nn.Module):
    """Calls a model, and takes the notes that would otherwise be left on it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self.model(*inputs, **keywords)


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
        self, backbone: nn.Module, n_classes: int, in_features: int | None, lr_factor: float | None
    ) -> None:
        super().__init__()
        if lr_factor is not None and not lr_factor >= 0:
            raise ValueError(f"lr_factor must not be negative, got {lr_factor}")
        if isinstance(getattr(backbone, "config", None), dict):
            self.config = {
                "backbone": backbones.copy_of(backbone).to("meta"),
                "n_classes": n_classes,
                "in_features": in_features,
                "lr_factor": lr_factor,
            }
        self.lr_factor, self._is_checked, body = lr_factor, False, backbones.copy_of(backbone)
        notes.write(self, notes.COLUMNS, notes.read(backbone, notes.COLUMNS))
        if in_features is None:
            self.network, (self._head_name, in_features) = body, backbones.find_head(body)
            backbones.remove_head(body, self._head_name)
        else:
            self.network = nn.Sequential(body, _Pooled(in_features), nn.Identity())
            self._head_name = "2"
        self.stages = backbones.find_stages(body)
        like = next(backbone.parameters(), torch.empty(0))
        head = LogisticRegression(in_features, n_classes).to(like.device, like.dtype)
        self.network.set_submodule(self._head_name, head)
        self.unfreeze(0)

    @property
    def head(self) -> Any:
        """The new `LogisticRegression`. Training it alone, on `features`, trains this model."""
        return self.network.get_submodule(self._head_name)

    @property
    def classes_(self) -> list[Any] | None:
        """The labels that the head was trained on, if they were text or categories."""
        return notes.read(self.head, notes.CLASSES)

    @classes_.setter
    def classes_(self, classes: list[Any] | None) -> None:
        notes.write(self.head, notes.CLASSES, classes)

    def forward(self, *inputs: Any, **keywords: Any) -> Tensor:
        """Return the logits for the backbone's arguments."""
        if not self._is_checked and not torch.compiler.is_compiling():
            self._check_head(inputs, keywords)
        return self._logits(inputs, keywords)

    def _logits(self, inputs: Any, keywords: dict[str, Any]) -> Any:
        if (keywords or len(inputs) > 1) and isinstance(self.network, nn.Sequential):
            first, *others = self.network  # a Sequential passes on a single input
            out = first(*inputs, **keywords)
            for layer in others:
                out = layer(out)
            return logits_of(out)
        return logits_of(self.network(*inputs, **keywords))

    def _check_head(self, inputs: Any, keywords: dict[str, Any]) -> None:
        """Require that the network passes on the head's logits, or their `log_softmax`."""

        def few_rows(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: few_rows(part) for key, part in value.items()}
            if isinstance(value, tuple):
                return tuple(map(few_rows, value))
            return value[:2].clone() if isinstance(value, Tensor) and value.ndim else value

        count = self.head.out_features
        logits = torch.linspace(-1, 1, count).to(self.head.bias)[None]
        hook = self.head.register_forward_hook(lambda _, __, out: logits.repeat(len(out), 1))
        with hook, evaluating(self):
            out = self._logits(few_rows(inputs), few_rows(keywords))
        allowed = (logits, logits.log_softmax(1))[: min(count, 2)]
        self._is_checked = getattr(out, "shape", ())[1:] == (count,) and any(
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
        """For an optimiser: the head's parameters at `lr`, and then each stage's at its rate."""
        factor = self.lr_factor
        return [
            {
                "params": parameters,
                "lr": lr * factor / depth if depth and factor is not None else lr,
            }
            for depth, parameters in enumerate(self._by_depth())
        ]

    def features(self, data: Any, batch_size: int = 100) -> tuple[Tensor, Any]:
        """Return what the head receives for each row of `(x, y)` data, and the rows' `y`."""
        data, rows = frames.by_names(data, self), check_count("batch_size", batch_size, 1)
        features, targets, received = [], [], list[Tensor]()
        # The stand-in learns the classes of this data, and the loss takes any targets.
        goal = Objective(_StandIn(self), lambda logits, _: logits.sum(), None, data)
        opened = open_data(data, goal.examples, rows, shuffle=False)
        hook = self.head.register_forward_pre_hook(lambda _, inputs: received.extend(inputs))
        with hook, evaluating(self):
            for (*x, y), *_ in opened.batches():
                goal.run(self, x)
                features.append(received[-1].flatten(1))
                targets.append(y)
                received.clear()
        y, classes = torch.cat(targets), notes.read(goal.model, notes.CLASSES)
        return torch.cat(features), y if classes is None else labels.decode(y, classes)

    def unwrap(self) -> nn.Module:
        """Return a copy in the backbone's own class, with the new head as an `nn.Linear`.

        Nothing in it is frozen. With `in_features` it is a `Sequential` of backbone, pooling and
        head.
        """
        network, head = backbones.copy_of(self.network), self.head
        linear = nn.Linear(head.in_features, head.out_features, device="meta")
        linear.load_state_dict({k: v.clone() for k, v in head.state_dict().items()}, assign=True)
        network.set_submodule(self._head_name, linear)
        named = list(map(str, self.classes_ or ()))
        backbones.announce_classes(network, [*named, *map(str, range(len(named), len(head.bias)))])
        for note in notes.ALL:
            notes.write(network, note, notes.read(self, note))
        for parameter in network.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
        return network.train(self.training)

    def _by_depth(self) -> list[list[Tensor]]:
        """The head's parameters, then each stage's. The last stage takes those that are in none."""
        depths: dict[Tensor, int] = {}
        for depth, module in enumerate([self.head, *self.stages[:-1], self.network]):
            for parameter in module.parameters():
                if parameter.is_floating_point():
                    depths.setdefault(parameter, depth)
        return [[p for p in depths if depths[p] == depth] for depth in range(len(self.stages) + 1)]


def transfer(
    backbone: nn.Module,
    n_classes: int,
    *,
    in_features: int | None = None,
    lr_factor: float | None = None,
) -> Transfer:
    """Return a frozen copy of `backbone` with a new head. Its buffers are frozen too.

    Parameters
    ----------
    backbone : nn.Module
        A classifier, such as torchvision's, timm's or Hugging Face's. Its head is replaced.
    n_classes : int
    in_features : int, optional
        For a backbone without a head: how many features it outputs, or how many channels, which
        are then averaged over positions.
    lr_factor : float, optional
        Once thawed, the k-th stage below the head learns at `lr * lr_factor / k`. By default every
        stage learns at `lr`.

    Examples
    --------
    >>> from mlfast.models import CNN
    >>> model = transfer(CNN((1, 28, 28), (8, 16), 32, 10), n_classes=3)
    >>> [name for name, p in model.named_parameters() if p.requires_grad]
    ['network.head.2.weight', 'network.head.2.bias']
    """
    return Transfer(backbone, n_classes, in_features, lr_factor)
