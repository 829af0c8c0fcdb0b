"""The generators that shuffling, dropout and augmentation draw from."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch


class Randomness:
    """The global generators of Python, NumPy and torch, those of `devices`, and `generators`."""

    def __init__(
        self, devices: Iterable[torch.device] = (), generators: Iterable[torch.Generator] = ()
    ) -> None:
        self.generators = [torch.default_generator, *generators]
        self.devices = set(devices) - {torch.device("cpu")}

    def get(self) -> dict[str, Any]:
        """Their states."""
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
        """Take back what `get` returned."""
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        for generator, saved in zip(self.generators, state["torch"], strict=False):
            generator.set_state(saved)
        for device in self.devices:
            saved = state["devices"].get(str(device))
            if saved is not None:
                torch.get_device_module(device).set_rng_state(saved, device)

    def seed(self) -> None:
        """Put each in one known state."""
        random.seed(0)
        np.random.seed(0)
        for generator in self.generators:
            generator.manual_seed(0)
        for device in self.devices:
            state = torch.Generator(device).manual_seed(0).get_state()
            torch.get_device_module(device).set_rng_state(state, device)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """A block whose draws the rest of the program does not notice."""
        state = self.get()
        try:
            yield
        finally:
            self.set(state)

    @contextlib.contextmanager
    def fixed(self) -> Iterator[None]:
        """Like `kept`, and the block draws the same numbers every time."""
        with self.kept():
            self.seed()
            yield
