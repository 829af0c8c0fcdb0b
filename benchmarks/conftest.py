import os

import pytest
import torch

import mlfast


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(scope="session")
def mnist():
    """The training set: uint8 images, (60000, 28, 28), and their labels."""
    if "MLFAST_DATA" not in os.environ:
        pytest.skip("set MLFAST_DATA to the folder that holds MNIST")
    from torchvision.datasets import MNIST

    data = MNIST(os.environ["MLFAST_DATA"])
    return data.data, data.targets


@pytest.fixture(scope="session")
def binary_mnist(mnist):
    return (mnist[0].flatten(1) > 127).float()


@pytest.fixture(scope="session")
def mnist_scores(mnist):
    """A float32 array of the first 50 principal components."""
    return mlfast.PCA(50).fit_transform(mnist[0].flatten(1) / 255).numpy()
