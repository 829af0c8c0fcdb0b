"""The only module that uses scikit-learn's private names, which any of its releases may change."""

import functools
from typing import Any, ClassVar

from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing as take_rows
from sklearn.utils._param_validation import Interval, StrOptions, validate_parameter_constraints

__all__ = ["Estimator", "Interval", "StrOptions", "constraints_of", "take_rows"]


def constraints_of(estimator: type[BaseEstimator]) -> dict[str, Any]:
    """The values that each parameter of one of scikit-learn's estimators may have."""
    return dict(estimator._parameter_constraints)


class Estimator(BaseEstimator):
    """Checks its parameters against `_constraints`, with scikit-learn's messages."""

    _constraints: ClassVar[dict[str, Any]] = {}

    def _check_parameters(self) -> None:
        parameters = self.get_params(deep=False)
        validate_parameter_constraints(self._constraints, parameters, type(self).__name__)

    @classmethod
    @functools.cache
    def _get_param_names(cls) -> list[str]:  # every fit asks, and reading a signature is slow
        return super()._get_param_names()
