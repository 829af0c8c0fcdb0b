"""`PCA`, with scikit-learn's interface."""

import copy as copying
import math
import numbers
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn import decomposition
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data
from torch import Tensor
from torch.utils.data import DataLoader

from mlfast.arrays import as_tensor
from mlfast.estimators import krylov, solvers
from mlfast.estimators.base import Transformer
from mlfast.estimators.minka import likeliest_count
from mlfast.estimators.moments import Moments, measure, measure_closely, measure_part
from mlfast.estimators.pca_model import Model
from mlfast.estimators.refinement import refined
from mlfast.estimators.solution import Columns, Solution
from mlfast.nn import PCAProjection
from mlfast.sklearn_internals import constraints_of
from mlfast.tables import Table

_LARGEST_DIRECT = 8192  # the side of a matrix that is solved outright: 512 MiB in float64
_LARGEST_DIRECT_SPARSE = 2048  # sparse products are cheap, so iterating pays sooner
_INTEGERS = int, numbers.Integral  # the first is quicker to test

# What `partial_fit` leaves to be solved for when it is first read.
_SOLVED = (
    "components_", "explained_variance_", "explained_variance_ratio_", "singular_values_", "mean_",
    "scale_", "noise_variance_", "n_components_", "_spreads",
)  # fmt: skip


class PCA(Transformer):
    """Principal component analysis, with scikit-learn's parameters, attributes and signs.

    Arrays, DataFrames and SciPy sparse matrices give arrays. Tensors give tensors, on their device.
    An error leaves the estimator as it was.

    Parameters
    ----------
    n_components : int, float or "mle", optional
        How many components to keep, the fraction of the variance that they must exceed, or Minka's
        estimate. By default all are kept.
    whiten : bool
        Scale each output to variance 1. Outputs beyond the data's rank are 0.
    standardize : bool
        First divide each column by its standard deviation, `scale_`, as `StandardScaler` does.
    svd_solver : {"auto", "full", "covariance_eigh", "arpack", "randomized"}
        "auto" solves the covariance or the Gram matrix, whichever is smaller, directly or by
        iteration as costs least, and iterates on the data if both are too large. "full" is an SVD
        in float64. "arpack" and "randomized" iterate on the data where few enough components are
        wanted.
    tol : float
        Iteration ends when each component v has ‖C v - λ v‖ ≤ tol λ. 0 stands for 1e-5 in float32
        and 1e-10 in float64.
    n_oversamples : int
        Extra vectors to iterate on.
    random_state : int or RandomState, optional
        Seeds the iteration on the data. By default every fit starts alike.
    copy, iterated_power, power_iteration_normalizer
        Accepted, and without effect: the input is never changed, and iteration runs to `tol`.

    Examples
    --------
    >>> PCA(2).fit_transform(torch.randn(100, 5).numpy()).shape
    (100, 2)
    """

    _constraints: ClassVar = {**constraints_of(decomposition.PCA), "standardize": ["boolean"]}

    def __init__(
        self,
        n_components: Any = None,
        *,
        copy: bool = True,
        whiten: bool = False,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
        standardize: bool = False,
    ) -> None:
        self.n_components = n_components
        self.copy = copy
        self.whiten = whiten
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.standardize = standardize

    # Fitting

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components of `X`: (samples, features), or a DataLoader of such batches."""
        self._fit(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        table = self._fit(X) or self._read(X)  # `X` is checked and converted once
        return table.like(self._model().project(table))

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add rows, or a DataLoader's. The result is that of one `fit` on all rows so far.

        Memory does not grow with the rows, and the components are solved for when first read.
        """
        self._check_parameters()
        updated = copying.copy(self)
        for batch in X if isinstance(X, DataLoader) else [X]:
            rows = (
                (batch[0] if isinstance(batch, (tuple, list)) else batch).flatten(1)
                if batch is not X
                else X
            )
            table, is_first = Table(rows), not hasattr(updated, "n_samples_")
            validate_data(updated, rows, reset=is_first, skip_check_array=True)
            count = min(self._check_count(math.inf, table.d) + 1, table.d)  # one more for the noise
            updated._gives_tensors = table.is_tensor
            updated._add(measure_part(table, count, self.standardize))
        return self._become(updated)

    def merge(self, *others: "PCA") -> Self:
        """Add the rows that other estimators have been fitted on, as if by `partial_fit`."""
        updated = copying.copy(self)
        for other in others:
            check_is_fitted(other)
            if not hasattr(updated, "n_samples_"):
                kept = ("n_features_in_", "feature_names_in_", "_gives_tensors")
                updated.__dict__.update(
                    {name: vars(other)[name] for name in kept if name in vars(other)}
                )
            if list(getattr(other, "feature_names_in_", [])) != list(
                getattr(updated, "feature_names_in_", [])
            ):
                raise ValueError(
                    "the estimators must have the same feature names, in the same order"
                )
            moments = other._kept_moments()
            is_alike = other.standardize == self.standardize
            updated._add(moments if is_alike else moments._replace(resolved=0))
        return self._become(updated)

    def merge_ranks(self, group: Any = None) -> Self:
        """Merge the partial fits of all ranks of `torch.distributed`. Every rank must call this."""
        ranks: list[Any] = [None] * torch.distributed.get_world_size(group)
        torch.distributed.all_gather_object(ranks, self, group)
        fitted = [rank for rank in ranks if hasattr(rank, "n_samples_")]
        return self._become(type(self)(**self.get_params()).merge(*fitted))

    def align_signs(self, reference: Any) -> Self:
        """Flip the components that point away from those of `reference`, a PCA or a matrix."""
        components = self._model().components
        others = as_tensor("reference", getattr(reference, "components_", reference)).to(components)
        if others.shape != components.shape:
            raise ValueError(
                f"reference must have shape {tuple(components.shape)}, got {tuple(others.shape)}"
            )
        opposes = (components * others).sum(1, keepdim=True) < 0
        self.components_ = self._output(torch.where(opposes, -components, components))
        return self

    def _fit(self, X: Any) -> Table | None:
        """Returns the checked `X`, unless it came in batches."""
        fitted, table = type(self)(**self._check_parameters()), None
        if isinstance(X, DataLoader):
            if not hasattr(fitted.partial_fit(X), "n_samples_"):
                raise ValueError("X must have at least one batch, got an empty DataLoader")
            fitted._solve_moments()
        else:
            table = Table(X, min_rows=2)
            fitted._fit_table(X, table)
        self._become(fitted)
        return table

    def _become(self, other: "PCA") -> Self:
        """Take over a finished fit, so that a failed one has changed nothing."""
        for name in (*_SOLVED, "feature_names_in_"):
            self.__dict__.pop(name, None)
        self.__dict__.update(vars(other))
        return self

    def _kept_moments(self) -> Moments:
        if self._moments is None:
            raise ValueError(
                "this fit kept no covariance to add to: use partial_fit from the start"
            )
        return self._moments

    def _add(self, moments: Moments) -> None:
        self._moments: Moments | None = (
            self._kept_moments().merged(moments) if hasattr(self, "n_samples_") else moments
        )
        self.n_samples_ = self.n_samples_seen_ = self._kept_moments().rows
        for name in _SOLVED:
            self.__dict__.pop(name, None)

    def __getattr__(self, name: str) -> Any:
        if name in _SOLVED and self.__dict__.get("_moments") is not None:
            try:
                self._check_count(self.n_samples_, self.n_features_in_)
            except ValueError as error:
                raise NotFittedError(f"too few rows have been seen: {error}") from error
            self._solve_moments()
            return self.__dict__[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if state.get("_moments") is not None:
            state["_moments"] = state["_moments"]._asdict()  # plain data, for `mlfast.save`
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        moments = state.get("_moments")
        super().__setstate__(state | ({"_moments": Moments.from_state(moments)} if moments else {}))

    def _check_count(self, n: float, d: int) -> int:
        """Check `n_components`, and return how many components to solve for."""
        wanted, available = self.n_components, int(min(n, d))
        if n < 2:
            raise ValueError(f"PCA needs at least 2 samples, got n_samples={n}")
        if wanted == "mle" and n < d:
            raise ValueError("n_components='mle' is only supported if n_samples >= n_features")
        if not isinstance(wanted, _INTEGERS):
            return available
        if int(wanted) > available:
            raise ValueError(
                f"n_components={wanted} must be between 0 and "
                f"min(n_samples, n_features)={available}"
            )
        return max(int(wanted), 1)

    def _kept_count(self, solution: Solution) -> int:
        wanted, (rows, mean, columns, *_) = self.n_components, solution.columns
        available = min(rows, mean.numel())
        if wanted is None or isinstance(wanted, _INTEGERS):
            return available if wanted is None else int(wanted)
        if wanted == "mle":
            return likeliest_count(columns.new_tensor(solution.signal(available)[0]), rows)
        ratios = solution.variances.clamp(min=0) / columns.sum()
        return min(int((ratios.cumsum(0) <= wanted).sum()) + 1, available)

    def _is_accurate(self, solution: Solution) -> bool:
        uses_all = self.n_components == "mle"
        return solution.resolves(
            len(solution.variances) if uses_all else self._kept_count(solution)
        )

    def _first_accurate(self, solutions: Iterable[Solution]) -> Solution:
        """Or else the last, which is the most careful."""
        for solution in solutions:
            if self._is_accurate(solution):
                break
        return solution

    def _tolerance(self, dtype: torch.dtype) -> float:
        """The solvers that name a direct method iterate, if at all, as far as rounding allows."""
        if self.svd_solver in ("covariance_eigh", "full"):
            return 0.0
        return self.tol or solvers.DEFAULT_TOLERANCE[dtype]

    def _solve_moments(self) -> None:
        moments = self._kept_moments()
        k = self._check_count(moments.rows, len(moments.mean))
        settings = k, self.standardize, self._tolerance(moments.dtype)
        solution = self._first_accurate(solvers.from_moments(moments, *settings))
        if moments.resolved < self._kept_count(solution) and not self._is_accurate(solution):
            raise ValueError(
                "some rows were fitted with a smaller n_components or another standardize, and too "
                "few of their digits were kept: fit them again with this estimator's parameters"
            )
        self._store(solution)

    def _fit_covariance(self, table: Table, k: int) -> None:
        moments = measure(table)
        for solution in solvers.from_covariance(
            moments, k, self.standardize, self._tolerance(table.dtype)
        ):
            if self._is_accurate(solution):
                self._add(moments._replace(resolved=self._kept_count(solution)))
                self._store(solution)
                return
        if len(solution.variances) == table.d and (better := refined(table, moments, solution)):
            self._add(better[0])
            self._store(better[1])
        else:
            self._add(measure_closely(table, moments))
            self._solve_moments()

    def _fit_table(self, X: Any, table: Table) -> None:
        self._note_features(X)
        n, d, k = table.n, table.d, self._check_count(table.n, table.d)
        solver, width = self.svd_solver, k + self.n_oversamples
        self._gives_tensors, tolerance = (
            table.is_tensor,
            self.tol or solvers.DEFAULT_TOLERANCE[table.dtype],
        )
        is_large = d > _LARGEST_DIRECT_SPARSE if table.is_sparse else min(n, d) > _LARGEST_DIRECT
        wants_iteration = solver in ("arpack", "randomized") or (
            solver != "covariance_eigh" and is_large and (solver == "auto" or table.is_sparse)
        )
        if wants_iteration and (krylov.MOST_BLOCKS + 1) * width <= d:
            random = check_random_state(0 if self.random_state is None else self.random_state)
            solution = solvers.iteratively(table, k, self.standardize, width, tolerance, random)
        elif table.is_sparse or solver == "covariance_eigh" or (d <= n and solver != "full"):
            self._fit_covariance(table, k)
            return
        elif solver == "full":
            solution = solvers.by_svd(table, self.standardize)
        else:
            solution = self._first_accurate(
                solvers.of_wide_table(table, k, self.standardize, tolerance)
            )
        self._moments, self.n_samples_, self.n_samples_seen_ = None, n, n
        self._store(solution)

    def _store(self, solution: Solution) -> None:
        k, columns = self._kept_count(solution), solution.columns
        kept, (signal, rest) = np.maximum(solution.variances.tolist()[:k], 0), solution.signal(k)
        self.n_components_ = k
        self.noise_variance_ = rest and rest / (min(self.n_samples_, self.n_features_in_) - k)
        values = {
            "components_": solution.components[:k],
            "explained_variance_": kept,
            "explained_variance_ratio_": kept / (columns.total() or 1),
            "singular_values_": np.sqrt(kept * (self.n_samples_ - 1)),
            "mean_": columns.mean,
            "scale_": columns.scale,
            "_spreads": np.sqrt(signal),
        }
        self.__dict__.update((name, self._stored(value, columns)) for name, value in values.items())

    def _stored(self, value: Tensor | np.ndarray | None, columns: Columns) -> Any:
        """A copy, of the data's kind and dtype."""
        if value is None:
            return None
        if self._gives_tensors:
            return torch.as_tensor(value).to(columns.mean.device, columns.dtype, copy=True)
        array = value.numpy(force=True) if isinstance(value, Tensor) else value
        return array.astype(np.float32 if columns.dtype == torch.float32 else np.float64)

    def _output(self, value: Tensor) -> Any:
        return value if self._gives_tensors else value.cpu().numpy()

    # Using a fit

    def _model(self) -> Model:
        if "components_" not in vars(self):  # the check is slow
            check_is_fitted(self)
        components, variances, spreads, mean = (
            as_tensor(name, getattr(self, name))
            for name in ("components_", "explained_variance_", "_spreads", "mean_")
        )
        scale = None if self.scale_ is None else as_tensor("scale_", self.scale_)
        return Model(components, variances, spreads, mean, scale, self.noise_variance_, self.whiten)

    def _read(self, X: Any, accept_sparse: bool = True) -> Table:
        table = Table(X, accept_sparse=accept_sparse)
        self._check_features(X)
        return table

    def transform(self, X: Any) -> Any:
        """Project `X` onto the components."""
        model, table = self._model(), self._read(X)
        return table.like(model.project(table))

    def inverse_transform(self, X: Any) -> Any:
        """Return the points whose projections are `X`."""
        model, table = self._model(), Table(X, accept_sparse=False)
        if table.d != self.n_components_:
            raise ValueError(f"X must have {self.n_components_} columns, got {table.d}")
        scores = X.to(table.dtype) if table.is_tensor else table.dense()
        return table.like(model.reconstruct(scores))

    def to_module(self) -> PCAProjection:
        """Return `transform` as a layer, in torch's default dtype."""
        model = self._model()
        layer = PCAProjection(self.n_features_in_, self.n_components_)
        layer.load_state_dict({"mean": model.mean, "projection": model.projection()})
        return layer

    def get_covariance(self) -> Any:
        """Return the covariance of the data under the fitted model."""
        model = self._model()
        return self._output(model.covariance().to(model.mean))

    def get_precision(self) -> Any:
        """Return the inverse of `get_covariance`. Raises `ValueError` if that is singular."""
        model = self._model()
        return self._output(model.precision().to(model.mean))

    def score_samples(self, X: Any) -> Any:
        """Return each row's log-likelihood under the fitted model, which must not be singular."""
        model, table = self._model(), self._read(X, accept_sparse=False)
        return table.like(model.log_likelihoods(table))

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean of `score_samples`."""
        return float(self.score_samples(X).mean())

    @property
    def _n_features_out(self) -> int:
        return self.n_components_
