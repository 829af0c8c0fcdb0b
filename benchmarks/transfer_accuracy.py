"""Fine-tunes ResNet-18 on 640 digits of 32 × 32, and prints the mean accuracy of three seeds.

Usage: MLFAST_DATA=folder python -m benchmarks.transfer_accuracy
"""

import copy
import functools
import os
import statistics

import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torchvision.datasets import MNIST

import mlfast
from mlfast.models import transfer

TRAINING_ROWS, TEST_ROWS, SEEDS = 640, 500, range(3)
EPOCHS, BATCH_SIZE = 3, 32
trainer = functools.partial(mlfast.Trainer, epochs=EPOCHS, batch_size=BATCH_SIZE, progress=False)


def stock_loop(backbone, train):
    model = copy.deepcopy(backbone)
    model.reset_classifier(10)
    optimizer = torch.optim.Adam(model.train().parameters(), fused=True)
    for _ in range(EPOCHS):
        for rows in torch.randperm(TRAINING_ROWS).split(BATCH_SIZE):
            optimizer.zero_grad()
            F.cross_entropy(model(train[0][rows]), train[1][rows]).backward()
            optimizer.step()
    return model


def thawed(backbone, train, lr_factor=None, head_first=False):
    model = transfer(backbone, 10, lr_factor=lr_factor)
    if head_first:
        mlfast.Trainer(model.head, lr=0.01, progress=False).fit(model.features(train))
    trainer(model.unfreeze()).fit(train)
    return model


RECIPES = {
    "a stock loop": stock_loop,
    "`unfreeze()`": thawed,
    "with `lr_factor=1`": functools.partial(thawed, lr_factor=1),
    "with `lr_factor=0.1`": functools.partial(thawed, lr_factor=0.1),
    "after training the head alone": functools.partial(thawed, head_first=True),
}


def accuracy(recipe, backbone, images, labels, seed):
    torch.manual_seed(seed)
    x = F.interpolate((images[:, None].float() - 0.45) / 0.225, 32, mode="bilinear")
    rows = torch.randperm(len(x))[: TRAINING_ROWS + TEST_ROWS].split([TRAINING_ROWS, TEST_ROWS])
    train, test = ((x[part].expand(-1, 3, -1, -1), labels[part]) for part in rows)
    return trainer(recipe(backbone, train)).evaluate(test, [])["accuracy"]


def main():
    backbone = timm.create_model("resnet18.a1_in1k", pretrained=True)
    backbone.to(memory_format=torch.channels_last)
    mnist, digits = MNIST(os.environ["MLFAST_DATA"], train=False), load_digits()
    count = TRAINING_ROWS + TEST_ROWS
    sets = [
        (mnist.data[:count] / 255, mnist.targets[:count]),
        (torch.from_numpy(digits.images) / 16, torch.from_numpy(digits.target)),
    ]
    for name, recipe in RECIPES.items():
        scores = [[accuracy(recipe, backbone, *data, seed) for seed in SEEDS] for data in sets]
        cells = (f"{statistics.mean(s):.1%} ({min(s):.1%} to {max(s):.1%})" for s in scores)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
