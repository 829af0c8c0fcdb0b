"""Prints what `precision="high"` does to trained networks' logits, and to training.

Usage: MLFAST_DATA=folder python -m benchmarks.precision_accuracy [logits] [training]
"""

import statistics
import sys

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_images

import mlfast
from benchmarks.fine_tuning import digits, plain_loop
from mlfast.models import CNN

SEEDS, TEST_ROWS = range(3), 2000


@torch.no_grad()
def print_logit_errors():
    photographs = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    x = F.interpolate(photographs.permute(0, 3, 1, 2) / 255, 224, mode="bilinear", antialias=True)
    x = (x.contiguous() - 0.45) / 0.225
    for name in ("resnet18.a1_in1k", "resnet50.a1_in1k"):
        model = timm.create_model(name, pretrained=True).eval()
        exact, rounded = model(x), mlfast.freeze(model, precision="high")(x)
        with torch.autocast("cpu"):
            rough = model(x).float()
        spread = (exact - exact.mean(1, keepdim=True)).norm()
        print(f"| {name} |", *(f"{(y - exact).norm() / spread:.1e} |" for y in (rounded, rough)))


def pretrained():
    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)


#: How to make each, and the rows that it trains on.
MODELS = {
    "CNN 32-64-128": (lambda: CNN((3, 32, 32), (32, 64), 128, 10), 5000),
    "ResNet-18, fine-tuned": (pretrained, 1000),
}


def accuracy(make, rows, precision, seed):
    torch.manual_seed(seed)
    model, (x, y) = make().to(memory_format=torch.channels_last), digits(False, TEST_ROWS)
    with mlfast.use_backend("numba"):
        plain_loop(mlfast.fuse(model, precision=precision), *digits(True, rows))
    with torch.no_grad():
        return (model.eval()(x).argmax(1) == y).double().mean().item()


def print_accuracies():
    for name, recipe in MODELS.items():
        scores = [[accuracy(*recipe, kind, seed) for seed in SEEDS] for kind in ("highest", "high")]
        cells = (f"{statistics.mean(s):.1%} ({min(s):.1%} to {max(s):.1%})" for s in scores)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


PARTS = {"logits": print_logit_errors, "training": print_accuracies}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
