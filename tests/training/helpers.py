import torch

from mlfast import Trainer


def blobs(rows=150, classes=3):
    y = torch.arange(rows) % classes
    return 5 * torch.eye(4)[y] + torch.randn(rows, 4), y


def quiet(model, **settings):
    return Trainer(
        model, **{"epochs": 5, "lr": 0.1, "batch_size": 32, "progress": False} | settings
    )
