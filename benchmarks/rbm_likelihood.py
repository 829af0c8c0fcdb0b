"""Trains a 784 x 500 RBM on stochastically binarised MNIST, and prints its test log-likelihood.

Usage: MLFAST_DATA=FOLDER python -m benchmarks.rbm_likelihood
"""

import os
import time

import torch
from torchvision.datasets import MNIST

from mlfast.models import RBM

EPOCHS = 120


def grey_images(train):
    return MNIST(os.environ["MLFAST_DATA"], train=train).data.flatten(1) / 255


def main():
    torch.manual_seed(0)
    grey, test = grey_images(train=True), grey_images(train=False).bernoulli()
    train = grey.bernoulli()
    rbm = RBM(784, 500)
    rbm.visible_bias.data = grey.mean(0).logit(1e-3)

    start = time.perf_counter()
    rbm.fit(
        train,
        epochs=EPOCHS,
        batch_size=100,
        lr=lambda epoch: 0.1 * (1 - (epoch + 0.9) / EPOCHS),
        method="pcd",
        steps=10,
        weight_decay=2e-5,
        callbacks=[lambda _: train.bernoulli_(grey)],  # `fit` reads this very tensor
    )
    trained = time.perf_counter()
    log_partition = rbm.log_partition(grey, generator=torch.Generator().manual_seed(0))
    value = rbm.log_likelihood(test, log_partition).mean()
    print(f"test log-likelihood {value:.2f} ± {log_partition.error:.2f} nats")
    print(f"training {trained - start:.0f} s, AIS {time.perf_counter() - trained:.0f} s")


if __name__ == "__main__":
    main()
