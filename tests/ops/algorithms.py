"""Overrules the convolution's cost model, so that a test knows which algorithm it has tested."""

import contextlib
from unittest import mock

from mlfast.kernels.cpu.conv import choice
from mlfast.ops.dispatch.plans import forget_plans


@contextlib.contextmanager
def preferring(*algorithms):
    """These serve whatever they support. Yields the names of those that were chosen."""
    cheapest, chosen = choice.cheapest, []

    def choose(candidates, problem, setting):
        usable = [a for a in algorithms if a in candidates and a.supports(problem)]
        algorithm = usable[0] if usable else cheapest(candidates, problem, setting)
        chosen.append(algorithm.name)
        return algorithm

    forget_plans()
    try:
        with mock.patch.object(choice, "cheapest", choose):
            yield chosen
    finally:
        forget_plans()
