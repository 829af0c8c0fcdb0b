"""Models: plain `nn.Module`s on mlfast's ops."""

from mlfast.models.cnn import CNN
from mlfast.models.finetuning import Transfer, transfer
from mlfast.models.mlp import MLP, LogisticRegression
from mlfast.models.rbm import RBM, pretrain
from mlfast.models.text import TextClassifier

__all__ = [
    "CNN",
    "MLP",
    "RBM",
    "LogisticRegression",
    "TextClassifier",
    "Transfer",
    "pretrain",
    "transfer",
]
