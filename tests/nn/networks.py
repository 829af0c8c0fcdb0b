"""Models for `fuse` and `freeze`: real architectures, and forwards that mislead a tracer."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torchvision import models


def _block(channels, filters):
    return nn.Sequential(
        nn.Conv2d(channels, filters, 3, padding=1), nn.ReLU(inplace=True),
        nn.Conv2d(filters, filters, 3, padding=1, bias=False), nn.BatchNorm2d(filters), nn.ReLU(),
    )  # fmt: skip


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([_block(3, 16), _block(16, 32)])
        self.up, self.merge = nn.ConvTranspose2d(32, 16, 2, 2), _block(32, 16)
        self.head = nn.Conv2d(16, 2, 1)

    def forward(self, x):
        skip = self.down[0](x)
        deep = self.down[1](F.max_pool2d(skip, 2))
        return self.head(self.merge(torch.cat((self.up(deep), skip), 1)))


def _vgg():
    model = models.vgg11(init_weights=False)
    model.avgpool, model.classifier = nn.AdaptiveAvgPool2d(1), nn.Linear(512, 10)  # 500 MB less
    return model


ARCHITECTURES = {
    "ResNet-18": models.resnet18,
    "ResNet-50": models.resnet50,
    "VGG": _vgg,
    "AlexNet": models.alexnet,
    "SqueezeNet": models.squeezenet1_1,
    "MobileNetV2": models.mobilenet_v2,
    "DenseNet": models.densenet121,
    "GoogLeNet": lambda: models.googlenet(aux_logits=False, init_weights=False),
    "U-Net": UNet,
}


def with_trained_norms(model):
    """Fresh BatchNorm layers are nearly the identity, which would hide a wrong fold."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.running_var):
                tensor.data.uniform_(0.6, 1.4)
            for tensor in (module.bias, module.running_mean):
                tensor.data.normal_(0, 0.1)
    return model


class Tricky(nn.Module):
    """A few stock layers under one of the forwards below."""

    def __init__(self, case):
        super().__init__()
        self.case, self.scale, self.calls = case, 2.0, 0
        self.a, self.b = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.norm, self.relu, self.pool = nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        self.body = nn.Sequential(self.a, self.relu, self.b, self.relu, self.pool, self.relu)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return getattr(self, f"_{self.case}")(x)

    def _shared_relu(self, x):
        return self.body(x)

    def _second_consumer(self, x):
        y = self.a(x)
        return self.pool(self.relu(y)) + self.pool(y)

    def _sliced_and_iterated(self, x):
        outputs = [self.body[:1](x), self.body[:2](x)]
        for layer in self.body[:3]:
            outputs.append(x := layer(x))
        return torch.stack(outputs)

    def _data_dependent(self, x):
        y = self.a(x)
        return self.relu(y) if x.mean() > 1 else y

    def _training_flag(self, x):
        y = self.a(x)
        return self.relu(y) if self.training else -y

    def _isinstance(self, x):
        if isinstance(x, torch.Tensor) and isinstance(self.a, nn.Conv2d):
            x = x.clamp(max=6)  # which the first input never reaches
        return self.relu(self.a(x))

    def _aliased_add(self, x):
        y = alias = self.a(x)
        y += self.b(x)
        return self.relu(y) + alias

    def _adds_into_the_residual(self, x):
        residual = alias = x * 2
        residual += self.a(x)
        return self.relu(residual) + alias

    def _input_changed_in_between(self, x):
        x = x + 0
        y = self.a(x)
        x.clamp_(max=6)
        return F.relu(y + x)

    def _broadcast_residual(self, x):
        mean = x.mean((2, 3), keepdim=True)
        return F.relu(self.norm(self.a(x)) + mean)

    def _attribute(self, x):
        return self.relu(self.a(x)) * self.scale

    def _counts_calls(self, x):
        self.calls += 1
        return self.a(x) * self.calls

    def _updates_a_buffer(self, x):
        self.total.add_(1)
        return self.a(x) * self.total

    def _random(self, x):
        return self.a(x) + torch.randn(1)

    def _functional(self, x):
        y = F.avg_pool2d(torch.relu(self.norm(self.a(x)) + x), kernel_size=2)
        return F.max_pool2d(self.b(y).relu_(), 2).view(x.size(0), -1)

    def _writes_through_a_view(self, x):
        y = self.a(x)
        y.view(y.size(0), -1).clamp_(max=6)
        return y

    def _accumulates_into_a_constant(self, x):
        total = torch.zeros(8)
        total += (self.a(x) - 6).relu().mean((0, 2, 3))  # 0 for the first input
        return total

    def _python_random(self, x):
        return self.a(x) * (random.random() < 0.9)

    def _overlapping_pool(self, x):
        return F.max_pool2d(self.relu(self.a(x)), 2, stride=1)


TRICKS = [name[1:] for name in vars(Tricky) if name[0] == "_" and name[1] != "_"]
