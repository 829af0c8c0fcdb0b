"""scikit-learn interfaces."""

from mlfast.estimators.bernoulli_rbm import BernoulliRBM
from mlfast.estimators.kernel_pca import KernelPCA
from mlfast.estimators.mlp import MLPClassifier, MLPRegressor
from mlfast.estimators.pca import PCA

__all__ = ["PCA", "BernoulliRBM", "KernelPCA", "MLPClassifier", "MLPRegressor"]
