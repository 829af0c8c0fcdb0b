"""The restricted Boltzmann machine."""

from mlfast.models.rbm.model import RBM

__all__ = ["RBM"]
