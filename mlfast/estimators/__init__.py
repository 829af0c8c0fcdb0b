"""scikit-learn interfaces."""

from mlfast.estimators.kernel_pca import KernelPCA
from mlfast.estimators.pca import PCA

__all__ = ["PCA", "KernelPCA"]
