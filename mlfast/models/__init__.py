"""Models: plain `nn.Module`s on mlfast's ops."""

from mlfast.models.cnn import CNN
from mlfast.models.rbm import RBM
from mlfast.models.text import TextClassifier

__all__ = ["CNN", "RBM", "TextClassifier"]
