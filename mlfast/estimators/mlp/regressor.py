"""`MLPRegressor`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_array
from sklearn.utils.metaestimators import available_if
from torch import Tensor

from mlfast.estimators.mlp.base import Perceptron, is_stochastic
from mlfast.sklearn_internals import StrOptions

_LINKS = {"squared_error": "identity", "poisson": "exp"}


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressorMixin, Perceptron):
    """A multilayer perceptron with the parameters and attributes of scikit-learn's.

    With the same `random_state` it takes the same steps, up to rounding. `y` has one value or
    several for each row.

    Examples
    --------
    >>> X = np.linspace(-1, 1, 50)[:, None]
    >>> model = MLPRegressor(hidden_layer_sizes=16, solver="lbfgs", tol=1e-3, random_state=0)
    >>> model.fit(X, X[:, 0] ** 2).score(X, X[:, 0] ** 2) > 0.95
    True
    """

    loss: str = "squared_error"
    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"

    _constraints: ClassVar[dict[str, Any]] = Perceptron._constraints | {
        "loss": [StrOptions(set(_LINKS))]
    }

    @available_if(is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch."""
        return self._fit(X, y, sample_weight, is_partial=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's value, or its values if `y` had several."""
        means = self._means(self._outputs(X))
        return means[:, 0] if self.n_outputs_ == 1 else means

    def _means(self, fields: Tensor) -> np.ndarray:
        return (fields.exp() if self.out_activation_ == "exp" else fields).numpy()

    def _score(self, fields: Tensor, y: np.ndarray, weights: np.ndarray) -> float:
        means = self._means(fields)
        return (
            float(r2_score(y, means, sample_weight=weights)) if np.isfinite(means).all() else np.nan
        )

    def _targets(self, y: np.ndarray, is_new: bool, is_partial: bool, classes: Any) -> np.ndarray:
        y = y.reshape(len(y), -1)
        if y.dtype.kind not in "biuf":
            y = check_array(y, dtype=np.float64, input_name="y")
        if self.loss == "poisson" and y.min() < 0:
            raise ValueError(f"y must not be negative for loss='poisson', got {y.min()}")
        if is_new:
            self.n_outputs_, self.out_activation_ = y.shape[1], _LINKS[self.loss]
        if (y.shape[1], _LINKS[self.loss]) != (self.n_outputs_, self.out_activation_):
            raise ValueError(
                f"cannot go on with another loss, or other than {self.n_outputs_} column(s) of y"
            )
        return y
