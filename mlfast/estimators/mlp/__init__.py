"""`MLPClassifier` and `MLPRegressor`."""

from mlfast.estimators.mlp.classifier import MLPClassifier
from mlfast.estimators.mlp.regressor import MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor"]
