"""Whole networks under `precision="high"`, against peers in float32 and in bfloat16."""

import copy

import pytest
import torch

import mlfast
from benchmarks.networks import NETWORKS, calibrated
from benchmarks.nn.test_training import eager_peers, step
from benchmarks.race import OURS, race, same_values
from mlfast.cli import peers
from mlfast.kernels.cpu.target import CPU_FEATURES

HAS_BFLOAT16 = CPU_FEATURES.get("avx512bf16") or CPU_FEATURES.get("bf16")
# Networks with random weights magnify a layer's error far more than trained ones do.
_SAME_OUTPUT = same_values(5e-2)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("batch", [1, 8])
def test_high_precision_inference(benchmark, name, batch):
    model, x = calibrated(*NETWORKS[name]), torch.randn(batch, *NETWORKS[name][1])
    frozen, exported = mlfast.freeze(model, precision="high"), peers.export(model, x)
    contenders = {
        OURS: torch.no_grad()(lambda: frozen(x)),
        "ONNX Runtime": peers.onnx_runtime(exported, x),
        "OpenVINO": peers.open_vino(exported, x),
    }
    race(
        benchmark,
        "high precision, frozen",
        f"high precision, {name}, batch {batch}",
        contenders,
        _SAME_OUTPUT,
        in_bfloat16=peers.open_vino(exported, x, "bf16") if HAS_BFLOAT16 else None,
        target=2.7 if (name, batch) == ("ResNet-18", 8) else None,
        mean=(f"high precision, batch {batch}", 2),
        rounds=3,
    )


def agree(ours, theirs):
    """Many ReLUs fall on the other side of 0, so the gradients need only point the same way."""
    _SAME_OUTPUT(ours[0], theirs[0])
    gradients = (torch.cat([grad.flatten() for grad in x[1]]).double() for x in (ours, theirs))
    assert torch.cosine_similarity(*gradients, 0, eps=0) > 0.9


@pytest.mark.parametrize("name", NETWORKS)
def test_high_precision_training(benchmark, name):
    (model, x), (moved, pixels), contenders = eager_peers(name)
    fast = torch.compile(copy.deepcopy(model), backend="mlfast", options={"precision": "high"})
    lowered = copy.deepcopy(moved)
    lowered.forward = torch.autocast("cpu")(lowered.forward)
    race(
        benchmark,
        "high precision, training",
        f"high precision, training {name}",
        contenders | {OURS: step(fast, x)},
        agree,
        in_bfloat16=step(lowered, pixels) if HAS_BFLOAT16 else None,
        mean=("high precision, training", 2.2),
        rounds=3,
    )
