"""What tells one run from another, so that a checkpoint resumes only its own."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from mlfast.training import fingerprints, samples
from mlfast.training.data import Data
from mlfast.training.early_stopping import EarlyStopping
from mlfast.training.learner import Learner
from mlfast.training.modes import in_mode
from mlfast.training.standings import snapshot

_TRAINING, _VALIDATION = "training data", "validation data"
_STREAM_LENGTH = 1000  # batches, as a guess of how far a schedule reaches


def _trained(model: nn.Module) -> list[bool]:
    return [parameter.requires_grad for parameter in model.parameters()]


def _made_up_weights(model: nn.Module) -> dict[str, Any]:
    """Each run starts from other weights, and zeros among them would hide what a layer does."""
    generator, weights = torch.Generator().manual_seed(0), model.state_dict()
    for name, value in weights.items():
        if isinstance(value, Tensor) and value.is_floating_point() and value.numel():
            noise = torch.rand(value.shape, generator=generator, device="cpu")
            if value.ndim > 1:  # of variance 1 / inputs, which keeps the activations' size
                weights[name] = noise.sub_(0.5).mul_(math.sqrt(12 / value[0].numel()))
            else:  # positive, as it may be a variance
                weights[name] = noise.add_(0.5)
    return weights


def _different(ours: dict[str, Any], saved: dict[str, Any]) -> list[str]:
    """A later version of torch or mlfast may have more to compare."""
    return [
        name for name in ours if not fingerprints.agree(ours[name], saved.get(name, ours[name]))
    ]


class Identity:
    """A run's settings, a few rows of its data, and what its learner does on them.

    Callbacks may change that behaviour. A script that runs again then behaves as the run did at its
    start, and objects that are used again behave as they did last, so both are kept.
    """

    def __init__(
        self,
        learner: Learner,
        rule: EarlyStopping,
        epochs: int,
        train: Data,
        validation: Data | None,
    ) -> None:
        self.learner, self.model = learner, learner.model
        self._unread = {_TRAINING: train} | (
            {} if validation is None else {_VALIDATION: validation}
        )
        self._trained_at_start = _trained(self.model)
        self._settings = {
            **learner.settings(),
            **learner.plan(epochs, _STREAM_LENGTH if train.is_stream else len(train)),
            "model": fingerprints.of_layers(self.model),
            "training data or batch size": train.fingerprint(),
            "order of the training data": train.order,
            _VALIDATION: None if validation is None else validation.fingerprint(),
            "monitored metric": (rule.monitor, rule.sign),
            "number of processes": learner.processes.count,
        }
        self._batch: Any = ()
        self._rows: dict[str, Any] = {}
        self._behaviour_at_start = learner.behaviour(self._batch)
        self._latest_behaviour: dict[str, Any] | None = None

    def observe(self, *, streams: bool) -> None:
        """Read a few rows, once. Streams wait for an epoch's end, as some can be read only once."""
        for name, data in list(self._unread.items()):
            if streams or not data.is_stream:
                sample = samples.take(self._unread.pop(name))
                self._rows |= {name: sample.fingerprint} if sample.fingerprint else {}
                if name == _TRAINING:
                    self._batch = sample.batch
                    behaviour = self._behaviour_with(_made_up_weights(self.model))
                    self._behaviour_at_start = behaviour | self._behaviour_at_start

    def note_behaviour(self) -> None:
        """Try the learner as it is now. If that is interrupted, only its start is known."""
        self._latest_behaviour = None
        self._latest_behaviour = self.learner.behaviour(self._batch)

    def state_dict(self) -> dict[str, Any]:
        """What `differences` compares with."""
        return {
            "settings": self._settings,
            "trained": (self._trained_at_start, _trained(self.model)),  # callbacks may thaw
            "rows": self._rows,
            "behaviour": (self._behaviour_at_start, self._latest_behaviour),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Take over how the run in a checkpoint started."""
        self._trained_at_start = saved["trained"][0]
        self._behaviour_at_start = saved.get("behaviour", [self._behaviour_at_start])[0]

    def differences(self, saved: dict[str, Any]) -> list[str]:
        """The first things found in which a checkpoint's run is not this one."""
        if different := _different(self._settings, saved["settings"]):
            return different
        if self._trained_at_start not in saved["trained"]:
            return ["set of frozen parameters"]
        if not self._has_the_frozen_weights(saved):
            return ["backbone or other frozen weights"]
        if "rows" not in saved:  # format 1
            return []
        self._unread = {name: data for name, data in self._unread.items() if name in saved["rows"]}
        self.observe(streams=True)
        if different := _different(self._rows, saved["rows"]):
            return different
        at_start, latest = saved["behaviour"]
        changed = _different(self._behaviour_at_start, at_start)
        if not changed or latest is None:
            return changed
        unlike_latest = _different(self._behaviour_with(saved["model"]), latest)
        return [name for name in changed if name in unlike_latest]

    def _has_the_frozen_weights(self, saved: dict[str, Any]) -> bool:
        named = zip(self.model.named_parameters(), *saved["trained"], strict=True)
        return all(
            saved["model"].get(name, parameter).cpu().equal(parameter.cpu())
            for (name, parameter), *was_trained in named
            if not any(was_trained)
        )

    def _behaviour_with(self, weights: dict[str, Any]) -> dict[str, Any]:
        """They go into the model itself, and not into a copy, as a loss may refer to it."""
        with in_mode(True, self.model):
            own = snapshot(self.model)
            try:
                self.model.load_state_dict(weights)
                return self.learner.behaviour(self._batch)
            finally:
                self.model.load_state_dict(own)
                self.learner.behaviour(self._batch)  # pruning, say, keeps what it last computed
