"""scikit-learn interfaces."""

from mlfast.estimators.pca import PCA

__all__ = ["PCA"]
