"""The restricted Boltzmann machine."""

from mlfast.models.rbm.model import RBM
from mlfast.models.rbm.stacking import pretrain

__all__ = ["RBM", "pretrain"]
