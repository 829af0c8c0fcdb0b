"""scikit-learn interfaces. Each is imported on first use, as each needs other large libraries."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlfast.estimators.bernoulli_rbm import BernoulliRBM
    from mlfast.estimators.kernel_pca import KernelPCA
    from mlfast.estimators.manifold.tsne import TSNE
    from mlfast.estimators.manifold.umap import UMAP
    from mlfast.estimators.mlp import MLPClassifier, MLPRegressor
    from mlfast.estimators.pca import PCA

__all__ = ["PCA", "TSNE", "UMAP", "BernoulliRBM", "KernelPCA", "MLPClassifier", "MLPRegressor"]

_MODULES = {
    "PCA": "pca",
    "TSNE": "manifold.tsne",
    "UMAP": "manifold.umap",
    "BernoulliRBM": "bernoulli_rbm",
    "KernelPCA": "kernel_pca",
    "MLPClassifier": "mlp",
    "MLPRegressor": "mlp",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
