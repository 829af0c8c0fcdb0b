"""The networks that whole-model speed is measured on, each with the shape of one input."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torchvision import models


def _unit(channels, filters, kernel=3, stride=1, activation=nn.ReLU, axes=2):
    conv, norm = (nn.Conv2d, nn.BatchNorm2d) if axes == 2 else (nn.Conv1d, nn.BatchNorm1d)
    layer = conv(channels, filters, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, norm(filters), activation())


class UNet(nn.Module):
    def __init__(self, widths=(32, 64, 128, 256)):
        super().__init__()

        def block(channels, filters):
            return nn.Sequential(_unit(channels, filters), _unit(filters, filters))

        narrower = widths[-2::-1]
        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in narrower)
        self.merge = nn.ModuleList(block(2 * n, n) for n in narrower)
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat((skips.pop(), up(x)), 1))
        return self.head(x)


def _silu(channels, filters, kernel=1, stride=1):
    return _unit(channels, filters, kernel, stride, nn.SiLU)


class _SplitBlock(nn.Module):
    """Half of the channels pass through residual units, and every stage is concatenated."""

    def __init__(self, channels, filters, depth=1):
        super().__init__()
        half = filters // 2
        self.enter, self.leave = _silu(channels, filters), _silu((2 + depth) * half, filters)
        self.units = nn.ModuleList(
            nn.Sequential(_silu(half, half, 3), _silu(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x):
        parts = list(self.enter(x).chunk(2, 1))
        for unit in self.units:
            parts.append(parts[-1] + unit(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):
    """In the style of YOLO: a backbone, pooling at several scales, a pyramid and three heads."""

    def __init__(self):
        super().__init__()
        self.stem = _silu(3, 16, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_silu(n, 2 * n, 3, 2), _SplitBlock(2 * n, 2 * n, depth))
            for n, depth in ((16, 1), (32, 2), (64, 2), (128, 1))
        )
        self.narrow, self.widen = _silu(256, 128), _silu(512, 256)
        self.merges = nn.ModuleList([_SplitBlock(384, 128), _SplitBlock(192, 64)])
        self.heads = nn.ModuleList(
            nn.Sequential(_silu(n, 64, 3), nn.Conv2d(64, 84, 1)) for n in (256, 128, 64)
        )

    def forward(self, x):
        x, features = self.stem(x), []
        for stage in self.stages:
            features.append(x := stage(x))
        pooled = [self.narrow(features.pop())]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        levels = [self.widen(torch.cat(pooled, 1))]
        for merge in self.merges:
            larger = F.interpolate(levels[-1], scale_factor=2.0)
            levels.append(merge(torch.cat((larger, features.pop()), 1)))
        return torch.cat(
            [head(x).flatten(2) for head, x in zip(self.heads, levels, strict=True)], 2
        )


class _SignalBlock(nn.Module):
    def __init__(self, channels, filters, stride):
        super().__init__()
        self.first = _unit(channels, filters, 7, stride, axes=1)
        self.second = _unit(filters, filters, 7, 1, nn.Identity, axes=1)
        self.skip = (
            _unit(channels, filters, 1, stride, nn.Identity, 1) if stride > 1 else nn.Identity()
        )

    def forward(self, x):
        return F.relu(self.second(self.first(x)) + self.skip(x))


def signal_resnet():
    blocks = (64, 64, 1), (64, 64, 1), (64, 128, 2), (128, 128, 1)
    body = _unit(12, 64, 7, 2, axes=1), *(_SignalBlock(*block) for block in blocks)
    return nn.Sequential(*body, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 5))


PHOTOGRAPH = 3, 224, 224
NETWORKS = {
    "ResNet-18": (models.resnet18, PHOTOGRAPH),
    "ResNet-50": (models.resnet50, PHOTOGRAPH),
    "ResNeXt-50": (models.resnext50_32x4d, PHOTOGRAPH),
    "MobileNetV2": (models.mobilenet_v2, PHOTOGRAPH),
    "MobileNetV3-Large": (models.mobilenet_v3_large, PHOTOGRAPH),
    "EfficientNet-B0": (models.efficientnet_b0, PHOTOGRAPH),
    "ConvNeXt-T": (models.convnext_tiny, PHOTOGRAPH),
    "DenseNet-121": (models.densenet121, PHOTOGRAPH),
    "U-Net": (UNet, (3, 128, 128)),
    "detector": (Detector, (3, 320, 320)),
    "1-D ResNet": (signal_resnet, (12, 5000)),
}


def calibrated(make, shape):
    """The network, with norms that have seen data.

    Fresh ones let a deep network's signal fade until its output is its last bias, which any
    implementation would get right. ConvNeXt's fresh blocks are scaled by 1e-6, to the same effect.
    """
    torch.manual_seed(0)
    model = make()
    for module in model.modules():
        if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d)):
            module.momentum = None
        if hasattr(module, "layer_scale"):
            nn.init.constant_(module.layer_scale, 0.3)
    with torch.no_grad():
        model(torch.randn(4, *shape))
    return model.eval()


def flops(model, x):
    """The arithmetic of one call's convolutions and products, by the textbook methods."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()
