"""Trains each classifier on MNIST with early stopping, and prints its test accuracy.

Usage: MLFAST_DATA=FOLDER python -m benchmarks.digit_accuracy
"""

import os
import time

import torch
from torch.optim.lr_scheduler import ExponentialLR
from torchvision.datasets import MNIST
from torchvision.transforms import ToTensor

from mlfast import EarlyStopping, Trainer
from mlfast.models import CNN, MLP, LogisticRegression

MODELS = {
    "logistic regression": lambda: LogisticRegression(784, 10),
    "MLP 784-128-10": lambda: MLP(784, 128, 10),
    "CNN 32-64-128": lambda: CNN((1, 28, 28), (32, 64), 128, 10),
}


def main():
    train, test = (MNIST(os.environ["MLFAST_DATA"], part, ToTensor()) for part in (True, False))
    for name, make_model in MODELS.items():
        torch.manual_seed(0)
        trainer = Trainer(
            make_model(),
            lr=2e-3,
            scheduler=lambda optimizer: ExponentialLR(optimizer, 0.85),
            early_stopping=EarlyStopping(monitor="val_accuracy"),
            progress=False,
        )
        start = time.perf_counter()
        epochs, seconds = trainer.fit(train).epochs, time.perf_counter() - start
        print(f"| {name} | {trainer.evaluate(test)['accuracy']:.2%} | {epochs} | {seconds:.1f} s |")


if __name__ == "__main__":
    main()
