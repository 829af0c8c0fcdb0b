"""scikit-learn interfaces."""

import importlib
from typing import TYPE_CHECKING, Any

from mlfast.estimators.bernoulli_rbm import BernoulliRBM
from mlfast.estimators.kernel_pca import KernelPCA
from mlfast.estimators.mlp import MLPClassifier, MLPRegressor
from mlfast.estimators.pca import PCA

if TYPE_CHECKING:
    from mlfast.estimators.manifold import TSNE, UMAP

__all__ = ["PCA", "TSNE", "UMAP", "BernoulliRBM", "KernelPCA", "MLPClassifier", "MLPRegressor"]


def __getattr__(name: str) -> Any:
    if name in __all__:  # the maps import Numba, which the others may never need
        return getattr(importlib.import_module("mlfast.estimators.manifold"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
