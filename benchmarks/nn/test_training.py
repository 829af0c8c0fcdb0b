"""Forward and backward through whole networks."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mlfast
from benchmarks.networks import NETWORKS, calibrated
from benchmarks.race import CPU, OURS, peak_memory, race, same_values
from mlfast.graph.tape.spare import forget_spares

BATCH = 8
TARGETS = {"ResNet-18": 2.0, "U-Net": 2.0}
# Among millions of ReLUs some fall on the other side of 0, which moves a gradient by a few percent.
_SAME_OUTPUT, _SAME_GRADIENT = same_values(1e-3), same_values(0.1)


def agree(ours, theirs):
    _SAME_OUTPUT(ours[0], theirs[0])
    _SAME_GRADIENT(*(torch.cat([grad.flatten() for grad in x[1]]) for x in (ours, theirs)))


def memory_of_a_step(run):
    """Including what mlfast would reuse from the last step. A new thread has no working memory."""
    forget_spares()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(peak_memory, run).result()


_METHOD = {"rounds": 3, "meter": CPU._replace(peak_memory=memory_of_a_step)}


def channels_last(value):
    is_signal = isinstance(value, torch.Tensor) and value.ndim == 3
    return value if is_signal else value.to(memory_format=torch.channels_last)


def step(model, x):
    def run():
        torch.manual_seed(0)  # for dropout and stochastic depth
        out = model(x)
        return out.detach(), torch.autograd.grad(out.sin().mean(), list(model.parameters()))

    return run


def eager_peers(name):
    make, shape = NETWORKS[name]
    model, x = calibrated(make, shape).train(), torch.randn(BATCH, *shape)
    for module in model.modules():
        if getattr(module, "momentum", 0) is None:
            module.momentum = 0.1
    moved = channels_last(copy.deepcopy(model)), channels_last(x)
    return (model, x), moved, {"torch NCHW": step(model, x), "torch NHWC": step(*moved)}


@pytest.mark.parametrize("name", NETWORKS)
def test_back_end(benchmark, name):
    (model, x), (moved, pixels), contenders = eager_peers(name)
    contenders[OURS] = step(torch.compile(copy.deepcopy(model), backend="mlfast"), x)
    same_dropout = {"fallback_random": True}  # or the results could not be compared
    contenders["compiled"] = step(torch.compile(copy.deepcopy(moved), options=same_dropout), pixels)
    goals = {"target": TARGETS.get(name, 1.25), "mean": ("back end, training", 1.7)}
    race(benchmark, "network training", f"back end, {name}", contenders, agree, **goals, **_METHOD)


@pytest.mark.parametrize("name", NETWORKS)
def test_fuse(benchmark, name):
    _, (moved, pixels), contenders = eager_peers(name)
    contenders[OURS] = step(mlfast.fuse(moved), pixels)
    goals = {"target": 1.0, "mean": ("fuse, training", 1.4)}
    race(benchmark, "network training", f"fuse, {name}", contenders, agree, **goals, **_METHOD)
