import copy

import pytest
import torch
from torch import nn
from torch._inductor import config as inductor
from torchvision import models

import mlfast
from benchmarks.networks import NETWORKS, calibrated, flops
from benchmarks.ops.test_conv import SET_A, fused_onednn
from benchmarks.race import OURS, race, same_values
from mlfast.cli import peers


def channels_last(value):
    return value.to(memory_format=torch.channels_last)


def inference_contenders(model, x):
    """Ours gets the model and the input as they are given. Each peer gets its best layout."""
    frozen, (stock, pixels) = mlfast.freeze(model), peers.channels_last(model, x)
    compiled = torch.compile(stock)
    with torch.no_grad(), inductor.patch(freezing=True):  # which folds and packs the weights
        compiled(pixels)
    contenders = {OURS: lambda: frozen(x), "compiled": lambda: compiled(pixels)}
    contenders |= peers.eager(model, x) | peers.engines(model, x)
    return {name: torch.no_grad()(run) for name, run in contenders.items()}


@pytest.mark.parametrize("layer", SET_A, ids=str)
def test_frozen_layer(benchmark, layer):
    conv = nn.Conv2d(layer.channels, layer.filters, 3, padding=1)
    model = nn.Sequential(conv, nn.ReLU(), *[nn.MaxPool2d(2)] * bool(layer.pool)).eval()
    x = channels_last(layer.tensors()[0])
    contenders = inference_contenders(model, x)
    contenders["fused oneDNN"] = fused_onednn(layer, (x, conv.weight.detach(), conv.bias.detach()))
    race(
        benchmark,
        "frozen",
        f"frozen, {layer}",
        contenders,
        flops=layer.flops,
        mean=("frozen, set A", 2.5),
    )


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("batch", [1, 8])
def test_frozen_network(benchmark, name, batch):
    model, x = calibrated(*NETWORKS[name]), torch.randn(batch, *NETWORKS[name][1])
    race(
        benchmark,
        f"frozen, batch {batch}",
        f"frozen {name}, batch {batch}",
        inference_contenders(model, x),
        target={1: 1.2, 8: 1.6}[batch] if name == "ResNet-18" else 1.05,
        flops=flops(model, x),
        mean=(f"frozen networks, batch {batch}", {1: 1.35, 8: 1.5}[batch]),
    )


def training_step(model, x, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, fused=True)

    def step():
        optimizer.zero_grad()
        logits = model(x)
        nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
        return logits

    return step


def test_fused_model(benchmark):
    model, x, labels = models.resnet18(), torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))
    contenders = {
        OURS: training_step(
            mlfast.fuse(channels_last(copy.deepcopy(model))), channels_last(x), labels
        ),
        "torch NHWC": training_step(channels_last(copy.deepcopy(model)), channels_last(x), labels),
        "compiled": training_step(
            torch.compile(channels_last(copy.deepcopy(model))), channels_last(x), labels
        ),
        "torch NCHW": training_step(model, x, labels),
    }
    race(
        benchmark,
        "fused",
        "fused ResNet-18 training step, batch 8",
        contenders,
        same_values(),
        target=1.5,
    )
