"""`TSNE`, with scikit-learn's interface."""

import functools
import math
import numbers
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from mlfast.estimators.manifold.base import POSITIVE, Map
from mlfast.estimators.manifold.points import Distinct
from mlfast.estimators.manifold.starts import principal_components
from mlfast.kernels.cpu.embedding.affinities import conditional_probabilities
from mlfast.kernels.cpu.embedding.descent import STEPS_PER_SORT, Descent
from mlfast.kernels.cpu.embedding.edges import Edges
from mlfast.sklearn_internals import Interval, StrOptions

_NEIGHBOURS_PER_PERPLEXITY = 3
_EXAGGERATED_STEPS = 250
_STEPS_PER_CHECK = 50
_START_SIZE = 1e-4
_LEAST_RATE = 50.0
_JITTER = 1e-6  # a few of float32's last digits
_FINAL_ANGLE = 0.2  # of the sum in the reported divergence
_NEW_ROW_PERPLEXITY = 5.0
_MOST_TREE_COMPONENTS = 3


def _keep_apart(positions: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Exaggeration can shrink a cluster until float32 makes it one point, which no force parts."""
    return positions + _JITTER * np.abs(positions).max() * random.standard_normal(positions.shape)


def _keep_visible(positions: np.ndarray) -> np.ndarray:
    """Without clusters, exaggeration shrinks the whole map, and would do so below float32."""
    centred = positions - [column.mean() for column in positions.T]
    return centred * max(1, _START_SIZE / (float(np.abs(centred).max()) or 1))


class TSNE(Map):
    """t-distributed stochastic neighbour embedding, with scikit-learn's parameters and attributes.

    It takes what `PCA` takes. One seed gives the same bits on any number of threads. Equal rows
    count once, and share a point. The fitted estimator keeps a copy of the rows, for `transform`.

    Parameters
    ----------
    n_components : int
        At most 3, unless `method` is "exact".
    perplexity : float
        The effective number of neighbours. It must be less than the number of rows.
    early_exaggeration : float
        The factor of the attraction in the first 250 steps.
    learning_rate : float or "auto"
        "auto" is n / (4 exaggeration) in each of the two stages, and at least 50.
    max_iter : int
        The steps of both stages.
    n_iter_without_progress, min_grad_norm
        End the second stage if the divergence has not fallen for this many steps, or if the
        gradient is this short. Both are checked every 50 steps.
    metric : {"euclidean", "cosine"}
    init : {"pca", "random"} or array of shape (n_samples, n_components)
    verbose : bool, optional
        Show a progress bar. By default one appears on a terminal after two seconds.
    random_state : int or RandomState, optional
        By default every fit starts alike.
    method : {"barnes_hut", "exact"}
        "exact" takes all pairs into both forces, and needs time and memory for n².
    angle : float
        A group of points repels as one if its size is under this share of its distance.
    metric_params, n_jobs
        The first must be None. The second has no effect: torch's thread count applies.

    Attributes
    ----------
    embedding_ : (n_samples, n_components)
    kl_divergence_ : float
    learning_rate_ : float
        That of the first stage.
    n_iter_ : int

    Examples
    --------
    >>> TSNE(perplexity=5).fit_transform(np.random.rand(50, 8)).shape
    (50, 2)
    """

    _constraints: ClassVar = Map._constraints | {
        "perplexity": [POSITIVE],
        "early_exaggeration": [Interval(numbers.Real, 1, None, closed="left")],
        "learning_rate": [StrOptions({"auto"}), POSITIVE],
        "max_iter": [Interval(numbers.Integral, _EXAGGERATED_STEPS, None, closed="left")],
        "n_iter_without_progress": [Interval(numbers.Integral, -1, None, closed="left")],
        "min_grad_norm": [Interval(numbers.Real, 0, None, closed="left")],
        "metric_params": [None],
        "init": [StrOptions({"pca", "random"}), "array-like"],
        "method": [StrOptions({"barnes_hut", "exact"})],
        "angle": [Interval(numbers.Real, 0, 1, closed="both")],
    }

    def __init__(
        self,
        n_components: int = 2,
        *,
        perplexity: float = 30.0,
        early_exaggeration: float = 12.0,
        learning_rate: float | str = "auto",
        max_iter: int = 750,
        n_iter_without_progress: int = 300,
        min_grad_norm: float = 1e-7,
        metric: str = "euclidean",
        metric_params: None = None,
        init: Any = "pca",
        verbose: int | None = None,
        random_state: Any = None,
        method: str = "barnes_hut",
        angle: float = 0.5,
        n_jobs: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.perplexity = perplexity
        self.early_exaggeration = early_exaggeration
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.n_iter_without_progress = n_iter_without_progress
        self.min_grad_norm = min_grad_norm
        self.metric = metric
        self.metric_params = metric_params
        self.init = init
        self.verbose = verbose
        self.random_state = random_state
        self.method = method
        self.angle = angle
        self.n_jobs = n_jobs

    def _neighbour_count(self, rows: int) -> int:
        wanted = math.ceil(_NEIGHBOURS_PER_PERPLEXITY * self.perplexity)
        return rows - 1 if self.method == "exact" else min(wanted, rows - 1)

    def _check_settings(self, rows: int) -> None:
        if self.perplexity >= rows:
            raise ValueError(f"perplexity ({self.perplexity}) must be less than n_samples ({rows})")
        if self.method == "barnes_hut" and self.n_components > _MOST_TREE_COMPONENTS:
            raise ValueError(
                f"n_components must be at most {_MOST_TREE_COMPONENTS} unless method='exact', "
                f"got {self.n_components}"
            )

    def _start(self, distinct: Distinct, random: np.random.Generator) -> np.ndarray:
        noise = random.standard_normal((len(distinct.firsts), self.n_components))
        if not isinstance(self.init, str):
            start = self._given_start(distinct)
            return start + _JITTER * (np.abs(start).max() or 1) * noise
        if self.init == "random":
            return _START_SIZE * noise
        scores = principal_components(distinct.rows, self.n_components, self.metric == "cosine")
        return _START_SIZE * (scores / (scores[:, 0].std() or 1) + 0.01 * noise)

    def _rate(self, n: int, exaggeration: float) -> float:
        is_auto = isinstance(self.learning_rate, str)
        return max(n / exaggeration / 4, _LEAST_RATE) if is_auto else float(self.learning_rate)

    def _joint_probabilities(self, distinct: Distinct) -> tuple[np.ndarray, Edges]:
        """An order of the rows, and the graph of the table in that order."""
        n, perplexity = len(distinct.firsts), self.perplexity
        if perplexity >= n:  # most rows were copies, and all others would be equally near
            perplexity = max(1, n / _NEIGHBOURS_PER_PERPLEXITY)
        weigh = functools.partial(conditional_probabilities, perplexity=perplexity)
        order, conditional = self._directed_graph(distinct, weigh)
        conditional.data /= 2 * n
        return order, Edges.of(conditional + conditional.T)

    def _advance(self, descent: Descent, steps: int, bar: Any) -> None:
        descent.advance(steps)
        bar.update(steps)
        self.n_iter_ += steps

    def _gather_clusters(self, descent: Descent, bar: Any) -> None:
        descent.restart(self.early_exaggeration, self.learning_rate_)
        while self.n_iter_ < _EXAGGERATED_STEPS:
            self._advance(descent, STEPS_PER_SORT, bar)
            descent.positions = _keep_visible(descent.positions)

    def _spread_out(self, descent: Descent, rate: float, bar: Any) -> None:
        descent.restart(1, rate)
        least, best_step = math.inf, 0
        while self.n_iter_ < self.max_iter:
            self._advance(descent, min(STEPS_PER_SORT, self.max_iter - self.n_iter_), bar)
            if self.n_iter_ % _STEPS_PER_CHECK:
                continue
            if (divergence := descent.divergence(descent.angle)) < least:
                least, best_step = divergence, self.n_iter_
            is_stuck = self.n_iter_ - best_step > self.n_iter_without_progress
            if is_stuck or math.sqrt(np.square(descent.gradient()).sum()) <= self.min_grad_norm:
                break

    def _lay_out(self, distinct: Distinct, random: np.random.Generator) -> np.ndarray:
        positions, n = self._start(distinct, random), len(distinct.firsts)
        self.learning_rate_ = self._rate(n, self.early_exaggeration)
        self.kl_divergence_, self.n_iter_ = 0.0, 0
        if n == 1:
            return np.zeros_like(positions)
        order, edges = self._joint_probabilities(distinct)
        descent = Descent(edges, positions[order], float(self.angle * (self.method != "exact")))
        with self._progress_bar(self.max_iter, "step") as bar:
            self._gather_clusters(descent, bar)
            descent.positions = _keep_apart(descent.positions, random)
            self._spread_out(descent, self._rate(n, 1), bar)
        self.kl_divergence_ = descent.divergence(min(descent.angle, _FINAL_ANGLE))
        positions[order] = descent.positions
        return positions

    def _attachment(self) -> tuple[int, float, float]:
        k = math.ceil(_NEIGHBOURS_PER_PERPLEXITY * min(self.perplexity, _NEW_ROW_PERPLEXITY))
        return k, 1 / max(self._n_features_out - 1, 1), 1.0

    def _weigh_anchors(self, distances: Tensor) -> Tensor:
        return conditional_probabilities(distances, min(self.perplexity, _NEW_ROW_PERPLEXITY))
