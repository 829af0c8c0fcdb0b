"""The only module that uses scikit-learn's private names, which any of its releases may change."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing as take_rows
from sklearn.utils._param_validation import Interval, StrOptions, validate_parameter_constraints
from sklearn.utils.validation import validate_data

__all__ = ["Estimator", "Interval", "StrOptions", "constraints_of", "take_rows"]


def constraints_of(estimator: type[BaseEstimator]) -> dict[str, Any]:
    """The values that each parameter of one of scikit-learn's estimators may have."""
    return dict(estimator._parameter_constraints)


def _check(kind: Any, /, **parameters: Any) -> None:
    validate_parameter_constraints(kind._constraints, parameters, kind.__name__)


# The check takes longer than the arithmetic of a small fit.
_check_once = functools.lru_cache(typed=True)(_check)
_ATOMS = {type(None), bool, int, float, str}


class Estimator(BaseEstimator):
    """Checks its parameters against `_constraints`, with scikit-learn's messages."""

    _constraints: ClassVar[dict[str, Any]] = {}

    def _check_parameters(self) -> dict[str, Any]:
        """Returns them."""
        parameters = self.get_params(deep=False)
        is_plain = _ATOMS.issuperset(map(type, parameters.values()))
        check: Callable[..., None] = _check_once if is_plain else _check
        check(type(self), **parameters)
        return parameters

    def _note_features(self, X: Any) -> None:
        """Set `n_features_in_` and `feature_names_in_`. Looking for names in an array is slow."""
        if type(X) is np.ndarray and X.ndim == 2:
            self.__dict__.pop("feature_names_in_", None)
            self.n_features_in_ = X.shape[1]
        else:
            validate_data(self, X, skip_check_array=True)

    def _check_features(self, X: Any) -> None:
        """Require those that were noted."""
        has_names = "feature_names_in_" in vars(self)
        if has_names or type(X) is not np.ndarray or X.shape[1:] != (self.n_features_in_,):
            validate_data(self, X, reset=False, skip_check_array=True)

    @classmethod
    @functools.cache
    def _get_param_names(cls) -> list[str]:  # every fit asks, and reading a signature is slow
        return super()._get_param_names()
