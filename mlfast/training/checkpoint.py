"""The file from which a run resumes."""

import os
from pathlib import Path
from typing import Any

import torch

from mlfast import storage
from mlfast.training.data import Data, InMemory
from mlfast.training.identity import Identity
from mlfast.training.learner import Learner
from mlfast.training.randomness import Randomness
from mlfast.training.standings import Standings

_KIND = "training checkpoint"


def _loader_generators(data: Data | None) -> list[torch.Generator]:
    """Those that the user gave to a DataLoader or to its sampler."""
    if data is None:
        return []
    loader: Any = None if isinstance(data, InMemory) else data.loader
    batches = getattr(data.sampling or loader, "batch_sampler", None)
    owners: Any = (loader, getattr(batches, "sampler", None))
    return [owner.generator for owner in owners if getattr(owner, "generator", None) is not None]


class Checkpoint:
    """Reads and writes one run's file. Only the first process touches it."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        learner: Learner,
        standings: Standings,
        epochs: int,
        train: Data,
        validation: Data | None,
    ) -> None:
        self.path, self.learner, self.standings = Path(path), learner, standings
        self.randomness = Randomness(
            (parameter.device for parameter in learner.model.parameters()),
            _loader_generators(train) + _loader_generators(validation),
        )
        self.identity = Identity(learner, standings.rule, epochs, train, validation)
        self.identity.observe(streams=False)

    def resume(self) -> None:
        """Take up the run in the file. If there is none, write one, to fail now if that fails."""
        processes = self.learner.processes
        saved = processes.agree(self._read() if processes.is_first else None)
        if saved is None:
            self._write()
            return
        own, randomness = saved["processes"][processes.rank]
        self.identity.load_state_dict(saved)
        self.learner.model.load_state_dict(saved["model"])
        parameters = self.learner.model.parameters()
        for parameter, is_trained in zip(parameters, saved["trained"][1], strict=True):
            parameter.requires_grad_(is_trained)
        self.learner.load_state_dict(saved["learner"] | {"own": own})
        self.standings.load_state_dict(saved["standings"])
        self.randomness.set(randomness)

    def write(self) -> None:
        """Replace the file, atomically, after an epoch."""
        try:
            self.identity.note_behaviour()
        finally:  # an interruption does not cost the epoch
            self._write()

    def _write(self) -> None:
        state, processes = self.learner.state_dict(), self.learner.processes
        content = {
            "kind": _KIND,
            **self.identity.state_dict(),
            "processes": processes.gather((state.pop("own", None), self.randomness.get())),
            "model": self.learner.model.state_dict(),
            "learner": state,
            "standings": self.standings.state_dict(),
        }
        if processes.is_first:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            storage.save(content, self.path)

    def _read(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        saved = storage.load(self.path)
        if not isinstance(saved, dict) or saved.get("kind") != _KIND:
            raise ValueError(f"{self.path} is not a checkpoint, and will not be overwritten")
        if not saved["standings"]["history"]:  # no epoch was finished, so nothing is lost
            return None
        if different := self.identity.differences(saved):
            raise ValueError(
                f"{self.path} is the checkpoint of another run, with a different "
                f"{' and '.join(different)}: name another file. To start from this one's "
                "weights, load `mlfast.load(path)['model']` into the model"
            )
        return saved
