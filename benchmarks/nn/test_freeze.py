import copy

import onnxruntime
import pytest
import torch
from torch import nn
from torch._inductor import config as inductor
from torchvision import models

import mlfast
from benchmarks.ops.test_conv import SET_A, fused_onednn
from benchmarks.race import OURS, race, same_values


def channels_last(value):
    return value.to(memory_format=torch.channels_last)


def onnx_runtime(model, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    program = torch.onnx.export(model, (x,), dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
    feed = {session.get_inputs()[0].name: x.numpy()}
    return lambda: session.run(None, feed)[0]


def inference_contenders(model, x):
    frozen, stock, pixels = (
        mlfast.freeze(model),
        channels_last(copy.deepcopy(model)),
        channels_last(x),
    )
    compiled = torch.compile(stock)
    with torch.no_grad(), inductor.patch(freezing=True):  # which folds and packs the weights
        compiled(pixels)
    return {
        OURS: lambda: frozen(pixels),
        "ONNX Runtime": onnx_runtime(model, x),
        "compiled": torch.no_grad()(lambda: compiled(pixels)),
        "torch NHWC": torch.no_grad()(lambda: stock(pixels)),
    }


@pytest.mark.parametrize("layer", SET_A, ids=str)
def test_frozen_layer(benchmark, layer):
    conv = nn.Conv2d(layer.channels, layer.filters, 3, padding=1)
    model = nn.Sequential(conv, nn.ReLU(), *[nn.MaxPool2d(2)] * bool(layer.pool)).eval()
    x = layer.tensors()[0]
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


@pytest.mark.parametrize(
    ("name", "make", "batch", "target"),
    [
        ("VGG-16 features", lambda: models.vgg16().features, 2, 2.2),
        ("ResNet-18", models.resnet18, 8, 1.6),
        ("ResNet-50", models.resnet50, 8, None),
        ("MobileNetV2", models.mobilenet_v2, 8, None),
    ],
)
def test_frozen_model(benchmark, name, make, batch, target):
    contenders = inference_contenders(make().eval(), torch.randn(batch, 3, 224, 224))
    race(benchmark, "frozen", f"frozen {name}, batch {batch}", contenders, target=target)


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
