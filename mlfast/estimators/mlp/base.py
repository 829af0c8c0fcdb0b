"""What the classifier and the regressor share."""

import copy
import itertools
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from scipy import sparse
from sklearn import neural_network
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from mlfast.arrays import as_tensor
from mlfast.estimators.mlp import lbfgs, stochastic
from mlfast.estimators.mlp.problem import Problem, tensor_of
from mlfast.kernels.cpu.mlp import recipe as terms
from mlfast.models.arguments import check_widths
from mlfast.ops.mlp import forward
from mlfast.sklearn_internals import Estimator, constraints_of

_ACTIVATIONS = {
    "identity": terms.IDENTITY,
    "relu": terms.RELU,
    "logistic": terms.SIGMOID,
    "tanh": terms.TANH,
}
_LOSSES = {  # by `out_activation_`
    "softmax": terms.SOFTMAX,
    "logistic": terms.LOGISTIC,
    "identity": terms.SQUARED,
    "exp": terms.POISSON,
}
_INPUT: dict[str, Any] = {"accept_sparse": "csr", "dtype": (np.float64, np.float32)}


def is_stochastic(model: Any) -> bool:
    """Whether the model has `partial_fit`."""
    if model.solver == "lbfgs":
        raise AttributeError("partial_fit is only available for stochastic optimizers, not lbfgs")
    return True


def _row_weights(sample_weight: Any, rows: int, dtype: np.dtype) -> np.ndarray:
    if sample_weight is None or np.isscalar(sample_weight):
        sample_weight = np.full(rows, 1 if sample_weight is None else sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=dtype, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight.shape == {weights.shape}, expected {(rows,)}")
    if weights.min() < 0 or weights.max() == 0:
        raise ValueError("sample_weight must not be negative, and needs a non-zero weight")
    return weights


@dataclass(eq=False, repr=False, kw_only=True)
class Perceptron(Estimator):
    """A subclass adds the positional parameters, and reads the targets."""

    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: int = 10
    max_fun: int = 15000

    _constraints: ClassVar[dict[str, Any]] = constraints_of(neural_network.MLPClassifier)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train anew, or go on under `warm_start`. A failure changes nothing."""
        return self._fit(X, y, sample_weight, is_partial=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _targets(self, y: np.ndarray, is_new: bool, is_partial: bool, classes: Any) -> np.ndarray:
        """`y` as in `Batches`. For a new model, this sets `n_outputs_` and `out_activation_`."""
        raise NotImplementedError

    def _score(self, fields: Tensor, y: np.ndarray, weights: np.ndarray) -> float:
        """`score`, from the last layer's fields and from `_targets`."""
        raise NotImplementedError

    def _strata(self, y: np.ndarray) -> np.ndarray | None:
        """Of the rows that early stopping holds out."""
        return None

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, is_partial: bool, classes: Any = None
    ) -> Self:
        self._check_parameters()
        if self.early_stopping and is_partial:
            raise ValueError("partial_fit does not support early_stopping=True")
        draft = copy.copy(self)
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            draft._train(X, y, sample_weight, is_partial, classes)
        self.__dict__ = draft.__dict__
        return self

    def _train(self, X: Any, y: Any, sample_weight: Any, is_partial: bool, classes: Any) -> None:
        """This replaces attributes, and changes none in place."""
        sizes = self.hidden_layer_sizes
        hidden = check_widths(
            "hidden_layer_sizes", sizes.tolist() if hasattr(sizes, "tolist") else sizes
        )
        is_new = not (hasattr(self, "coefs_") and (self.warm_start or is_partial))
        X, y = validate_data(self, X, y, reset=is_new, multi_output=True, **_INPUT)
        y = y.toarray() if sparse.issparse(y) else y
        y = column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y
        targets, random = (
            self._targets(y, is_new, is_partial, classes),
            check_random_state(self.random_state),
        )
        widths = [X.shape[1], *hidden, self.n_outputs_]
        if is_new:
            self._initialize(widths, random, X.dtype)
        elif [weight.T.shape for weight in self._arrays()[::2]] != list(itertools.pairwise(widths)):
            raise ValueError(f"cannot go on from weights of other hidden_layer_sizes than {hidden}")

        dtype = np.dtype(np.float64 if self.solver == "lbfgs" else X.dtype.type)
        problem = Problem(
            X.astype(dtype, copy=False),
            targets.astype(dtype, copy=False),
            _row_weights(sample_weight, X.shape[0], dtype),
            _ACTIVATIONS[self.activation],
            _LOSSES[self.out_activation_],
            float(self.alpha),
        )
        arrays = [np.array(array, dtype, order="C") for array in self._arrays()]
        parameters = list(map(torch.from_numpy, arrays))
        if self.solver == "lbfgs":
            lbfgs.minimize(self, problem, parameters)
        else:
            self._start_records(is_new)
            stochastic.Run(self, problem, parameters, random, is_partial).train()
        if not (
            math.isfinite(getattr(self, "loss_", 0)) and all(np.isfinite(a).all() for a in arrays)
        ):
            raise ValueError(
                "Solver produced non-finite parameter weights or loss. Scale the data, or lower "
                "learning_rate_init."
            )
        self.coefs_, self.intercepts_ = [weight.T for weight in arrays[::2]], arrays[1::2]

    def _initialize(self, widths: list[int], random: np.random.RandomState, dtype: Any) -> None:
        """Glorot's uniform weights, drawn in scikit-learn's order so that a seed means the same."""
        gain = 2 if self.activation == "logistic" else 6
        self.coefs_, self.intercepts_, self._optimizer = [], [], None
        for inputs, units in itertools.pairwise(widths):
            bound = math.sqrt(gain / (inputs + units))
            self.coefs_.append(random.uniform(-bound, bound, (inputs, units)).astype(dtype))
            self.intercepts_.append(random.uniform(-bound, bound, units).astype(dtype))
        self.n_layers_, self.n_iter_, self.t_ = len(widths), 0, 0

    def _start_records(self, is_new: bool) -> None:
        """A warm start goes on with them, as far as it stops by the same measure."""
        old = {} if is_new else vars(self).copy()
        self.loss_curve_ = list(old.get("loss_curve_", ()))
        self._no_improvement_count = old.get("_no_improvement_count", 0)
        self.best_loss_ = self.best_validation_score_ = self.validation_scores_ = None
        if self.early_stopping:
            best = old.get("best_validation_score_")
            self.best_validation_score_ = -math.inf if best is None else best
            self.validation_scores_ = list(old.get("validation_scores_") or ())
        else:
            self.best_loss_ = math.inf if old.get("best_loss_") is None else old["best_loss_"]

    def _arrays(self) -> list[np.ndarray]:
        """Each layer's weight, in torch's layout, and its bias."""
        pairs = zip(self.coefs_, self.intercepts_, strict=True)
        return [array for coef, intercept in pairs for array in (coef.T, intercept)]

    def _outputs(self, X: Any) -> Tensor:
        """The last layer's, before its activation."""
        check_is_fitted(self)
        x = tensor_of(validate_data(self, X, reset=False, **_INPUT))
        parameters = [as_tensor("coefs_", array) for array in self._arrays()]
        dtype = torch.promote_types(x.dtype, parameters[0].dtype)
        parameters = [parameter.to(dtype) for parameter in parameters]
        with torch.autocast("cpu", enabled=False):
            return forward(x.to(dtype), parameters, _ACTIVATIONS[self.activation])

    def _validation_score(
        self, parameters: list[Tensor], x: Any, y: np.ndarray, weights: np.ndarray
    ) -> float:
        fields = forward(tensor_of(x), parameters, _ACTIVATIONS[self.activation])
        if not weights.any():
            raise ValueError("the rows that early stopping holds out all have a weight of 0")
        return self._score(fields, y, weights) if fields.isfinite().all() else math.nan
