"""The file from which a run resumes."""

import os
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from mlfast import storage
from mlfast.training import fingerprints
from mlfast.training.data import Data, InMemory
from mlfast.training.learner import Learner
from mlfast.training.standings import Standings

_KIND = "training checkpoint"


def _trained(model: nn.Module) -> list[bool]:
    return [parameter.requires_grad for parameter in model.parameters()]


def _loader_generators(data: Data | None) -> list[torch.Generator]:
    """Those that the user gave to a DataLoader or to its sampler."""
    if data is None:
        return []
    loader: Any = None if isinstance(data, InMemory) else data.loader
    batches = getattr(data.sampling or loader, "batch_sampler", None)
    owners: Any = (loader, getattr(batches, "sampler", None))
    return [owner.generator for owner in owners if getattr(owner, "generator", None) is not None]


class _Randomness:
    """Every generator that shuffling, dropout and augmentation may draw from."""

    def __init__(self, model: nn.Module, train: Data, validation: Data | None) -> None:
        self.generators = [torch.default_generator]
        self.generators += _loader_generators(train) + _loader_generators(validation)
        self.devices = {p.device for p in model.parameters()} - {torch.device("cpu")}

    def get(self) -> dict[str, Any]:
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            "torch": [generator.get_state() for generator in self.generators],
            "devices": {
                str(device): torch.get_device_module(device).get_rng_state(device)
                for device in self.devices
            },
        }

    def set(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        for generator, saved in zip(self.generators, state["torch"], strict=False):
            generator.set_state(saved)
        for device in self.devices:
            saved = state["devices"].get(str(device))
            if saved is not None:
                torch.get_device_module(device).set_rng_state(saved, device)


class Checkpoint:
    """Reads and writes one run's file. Only the first process touches it."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        learner: Learner,
        standings: Standings,
        train: Data,
        validation: Data | None,
    ) -> None:
        self.path, self.learner, self.standings = Path(path), learner, standings
        self.randomness = _Randomness(learner.model, train, validation)
        self.trained_at_start = _trained(learner.model)
        self.settings = learner.settings() | {
            "model": fingerprints.of_layers(learner.model),
            "training data or batch size": train.fingerprint(),
            "validation data": None if validation is None else validation.fingerprint(),
            "monitored metric": (standings.rule.monitor, standings.rule.sign),
            "number of processes": learner.processes.count,
        }

    def resume(self) -> None:
        """Take up the run in the file. If there is none, write one, to fail now if that fails."""
        processes = self.learner.processes
        saved = processes.agree(self._read() if processes.is_first else None)
        if saved is None:
            self.write()
            return
        own, randomness = saved["processes"][processes.rank]
        self.learner.model.load_state_dict(saved["model"])
        self.trained_at_start, trained = saved["trained"]
        for parameter, is_trained in zip(self.learner.model.parameters(), trained, strict=True):
            parameter.requires_grad_(is_trained)
        self.learner.load_state_dict(saved["learner"] | {"own": own})
        self.standings.load_state_dict(saved["standings"])
        self.randomness.set(randomness)

    def write(self) -> None:
        """Replace the file, atomically."""
        state, processes = self.learner.state_dict(), self.learner.processes
        content = {
            "kind": _KIND,
            "settings": self.settings,
            "processes": processes.gather((state.pop("own", None), self.randomness.get())),
            "model": self.learner.model.state_dict(),
            "trained": (self.trained_at_start, _trained(self.learner.model)),  # callbacks may thaw
            "learner": state,
            "standings": self.standings.state_dict(),
        }
        if processes.is_first:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            storage.save(content, self.path)

    def _has_the_frozen_weights(self, saved: dict[str, Any]) -> bool:
        named = zip(self.learner.model.named_parameters(), *saved["trained"], strict=True)
        return all(
            saved["model"].get(name, parameter).cpu().equal(parameter.cpu())
            for (name, parameter), *was_trained in named
            if not any(was_trained)
        )

    def _read(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        saved = storage.load(self.path)
        if not isinstance(saved, dict) or saved.get("kind") != _KIND:
            raise ValueError(f"{self.path} is not a checkpoint, and will not be overwritten")
        if not saved["standings"]["history"]:  # no epoch was finished, so nothing is lost
            return None
        # A later version of torch or mlfast may have more settings.
        known = self.settings | saved["settings"]
        different = [name for name, value in self.settings.items() if known[name] != value]
        if not different and self.trained_at_start not in saved["trained"]:
            different = ["set of frozen parameters"]
        if not different and not self._has_the_frozen_weights(saved):
            different = ["backbone or other frozen weights"]
        if different:
            raise ValueError(
                f"{self.path} is the checkpoint of another run, with a different "
                f"{' and '.join(different)}: name another file. To start from this one's "
                "weights, load `mlfast.load(path)['model']` into the model"
            )
        return saved
