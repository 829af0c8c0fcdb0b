"""The demo's work in stock PyTorch, as a careful user would write it."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlfast.cli.datasets import Split


def pca(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the variances of the first k components, and the total variance."""
    centred = x - x.mean(-2, keepdim=True)
    variances, _ = torch.linalg.eigh(centred.mT @ centred / (x.shape[-2] - 1))
    return variances[..., -k:], variances.sum(-1)


def gibbs(v: Tensor, w: Tensor, b: Tensor, c: Tensor, steps: int) -> Tensor:
    """Run Gibbs chains. Comparing with `rand` is faster than `bernoulli`."""
    for _ in range(steps):
        means = torch.addmm(c, v, w).sigmoid_()
        means = torch.addmm(b, torch.rand_like(means).lt_(means), w.T).sigmoid_()
        v = torch.rand_like(means).lt_(means)
    return v


def update_rbm(v: Tensor, fantasy: Tensor, w: Tensor, b: Tensor, c: Tensor, lr: float) -> None:
    """Take one step towards the data `v`, and away from as many samples."""
    rate = lr / len(v)
    h, fantasy_h = torch.addmm(c, v, w).sigmoid_(), torch.addmm(c, fantasy, w).sigmoid_()
    w.addmm_(v.T, h, alpha=rate).addmm_(fantasy.T, fantasy_h, alpha=-rate)
    b.add_((v - fantasy).sum(0), alpha=rate)
    c.add_((h - fantasy_h).sum(0), alpha=rate)


def train_rbm(
    data: Tensor,
    w: Tensor,
    b: Tensor,
    c: Tensor,
    epochs: int,
    batch_size: int,
    lr: float,
    steps: int,
) -> None:
    """Update the parameters by contrastive divergence."""
    for _ in range(epochs):
        for rows in torch.randperm(len(data)).split(batch_size):
            v = data[rows]
            update_rbm(v, gibbs(v, w, b, c, steps), w, b, c, lr)


def cnn(
    input_shape: tuple[int, ...], channels: tuple[int, int], hidden: int, classes: int
) -> nn.Module:
    """The same layers as `mlfast.models.CNN`, in the faster memory format."""
    depth, height, width = input_shape
    model = nn.Sequential()
    for pair in ((depth, channels[0]), channels):
        model.extend([nn.Conv2d(*pair, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)])
    features = channels[1] * (height // 4) * (width // 4)
    model.extend([nn.Flatten(), nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, classes)])
    return model.to(memory_format=torch.channels_last)


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3)
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


def resnet(widths: tuple[int, ...], classes: int) -> nn.Module:
    """He et al.'s network for colour images, with one block for each width."""
    model = nn.Sequential(_convolution(3, widths[0], 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
    model.extend(_Residual(*pair) for pair in itertools.pairwise((widths[0], *widths)))
    return model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes)])


@torch.no_grad()
def serve(model: nn.Module, images: Tensor) -> Tensor:
    """The logits of images that arrive one at a time."""
    return torch.cat([model(image) for image in images.split(1)])


@torch.no_grad()
def accuracy(model: nn.Module, data: Split, batch_size: int) -> float:
    """The share of `data` that is classified correctly."""
    logits = torch.cat([model(images) for images in data.images.split(batch_size)])
    return float((logits.argmax(1) == data.labels).float().mean())


def train_classifier(
    model: nn.Module, train: Split, validation: Split, epochs: int, batch_size: int
) -> None:
    """Train with fused Adam on resident tensors, validating after each epoch."""
    from tqdm.auto import trange

    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for _ in (bar := trange(epochs, desc="stock PyTorch", unit="epoch")):
        for rows in torch.randperm(len(train.labels)).split(batch_size):
            optimizer.zero_grad()
            F.cross_entropy(model(train.images[rows]), train.labels[rows]).backward()
            optimizer.step()
        bar.set_postfix(val_accuracy=accuracy(model, validation, batch_size))
