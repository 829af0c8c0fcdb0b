"""Fine-tunes ResNet-18 on 3,000 digits of 32 × 32, with and without mlfast, and prints accuracies.

Usage: MLFAST_DATA=folder python -m benchmarks.fine_tuning
"""

import copy
import os

import timm
import torch
import torch.nn.functional as F
from torchvision.datasets import MNIST

import mlfast

TRAINING_ROWS, TEST_ROWS, EPOCHS, BATCH_SIZE = 3000, 2000, 3, 50


def digits(is_training, count):
    data = MNIST(os.environ["MLFAST_DATA"], train=is_training)
    x = F.interpolate((data.data[:count, None] / 255 - 0.45) / 0.225, 32, mode="bilinear")
    return x.expand(-1, 3, -1, -1).contiguous(), data.targets[:count]


def plain_loop(model, x, y):
    optimizer = torch.optim.Adam(model.train().parameters(), fused=True)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(BATCH_SIZE):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()


def compiled_trainer(model, x, y):
    settings = {"epochs": EPOCHS, "batch_size": BATCH_SIZE, "progress": False}
    mlfast.Trainer(model, compile=True, **settings).fit((x, y))


WAYS = {
    "stock torch": plain_loop,
    "`fuse`": lambda model, *data: plain_loop(mlfast.fuse(model), *data),
    "`Trainer(compile=True)`": compiled_trainer,
}


def main():
    torch.manual_seed(0)
    start = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    training, (x, y) = digits(True, TRAINING_ROWS), digits(False, TEST_ROWS)
    for name, train in WAYS.items():
        torch.manual_seed(0)
        train(model := copy.deepcopy(start).to(memory_format=torch.channels_last), *training)
        with torch.no_grad():
            accuracy = (model.eval()(x).argmax(1) == y).double().mean()
        print(f"| {name} | {accuracy:.1%} |", flush=True)


if __name__ == "__main__":
    main()
