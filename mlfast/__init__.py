"""Drop-in PyTorch ops with their own kernels, and the models and trainers on top of them."""

import importlib
from typing import TYPE_CHECKING, Any

from mlfast import models, nn, ops
from mlfast.nn import freeze, fuse, fusion_report
from mlfast.ops.dispatch.requests import use_backend
from mlfast.storage import load, save
from mlfast.training import EarlyStopping, History, Trainer, select, split

if TYPE_CHECKING:
    from mlfast import preprocessing
    from mlfast.estimators import (
        PCA,
        TSNE,
        UMAP,
        BernoulliRBM,
        KernelPCA,
        MLPClassifier,
        MLPRegressor,
    )

__version__ = "0.1.0"
__all__ = [
    "PCA",
    "TSNE",
    "UMAP",
    "BernoulliRBM",
    "EarlyStopping",
    "History",
    "KernelPCA",
    "MLPClassifier",
    "MLPRegressor",
    "Trainer",
    "freeze",
    "fuse",
    "fusion_report",
    "load",
    "models",
    "nn",
    "ops",
    "preprocessing",
    "save",
    "select",
    "split",
    "use_backend",
]


def __getattr__(name: str) -> Any:
    # These import scikit-learn, which takes about a second.
    if name == "preprocessing":
        return importlib.import_module("mlfast.preprocessing")
    if name in __all__:
        return getattr(importlib.import_module("mlfast.estimators"), name)
    raise AttributeError(f"module 'mlfast' has no attribute {name!r}")
