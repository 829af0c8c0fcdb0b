"""`UMAP`, with the main parameters of umap-learn."""

import numbers
from typing import Any, ClassVar

import numpy as np
import scipy.optimize
import scipy.sparse
import torch
from torch import Tensor

from mlfast.estimators.manifold import points
from mlfast.estimators.manifold.base import Map
from mlfast.estimators.manifold.points import Distinct
from mlfast.estimators.manifold.starts import principal_components, spectral_layout
from mlfast.kernels.cpu.embedding.affinities import memberships
from mlfast.kernels.cpu.embedding.sampling import Forces, Layout
from mlfast.ops.checks import check_fits
from mlfast.sklearn_internals import Interval, StrOptions

_SMALL_TABLE, _EPOCHS_IF_SMALL, _EPOCHS_IF_LARGE = 10_000, 500, 200
_START_SIDE, _JITTER = 10.0, 1e-4
_BYTES_PER_NEIGHBOUR = 40
_MOST_ANCHORS = 30  # of a new row


def _fit_curve(min_dist: float, spread: float) -> tuple[float, float]:
    """a and b, so that 1 / (1 + a r^2b) is about 1 up to `min_dist`, and then falls by `spread`."""
    r = np.linspace(0, 3, 300)[1:]  # in units of the spread
    wanted = np.exp(-np.maximum(r - min_dist / spread, 0))
    (a, b), _ = scipy.optimize.curve_fit(lambda r, a, b: 1 / (1 + a * r ** (2 * b)), r, wanted)
    return float(a / spread ** (2 * b)), float(b)


def _fuzzy_union(rows: Any, k: int, is_cosine: bool) -> tuple[np.ndarray, Any]:
    """An order of the rows, and in that order the chance that either of two names the other."""
    order, found = points.own_neighbours(rows, k, is_cosine)
    directed = points.as_graph(found, memberships(found.distances))
    opposite = directed.T.tocsr()
    directed = opposite.T.tocsr()  # with sorted columns, which SciPy merges faster
    graph = directed + opposite - directed * opposite
    np.minimum(graph.data, 1, out=graph.data)  # rounding may exceed it
    return order, graph


class UMAP(Map):
    """Uniform manifold approximation and projection, with the main parameters of umap-learn.

    It takes what `PCA` takes. One seed gives the same bits on any number of threads. Equal rows
    count once, and share a point. The fitted estimator keeps a copy of the rows, for `transform`.

    Parameters
    ----------
    n_neighbors : int
        The size of each row's neighbourhood, which includes the row. At most the number of rows.
    n_components : int
        At most 128.
    metric : {"euclidean", "cosine"}
    n_epochs : int, optional
        By default 500 for up to 10,000 rows, and 200 for more.
    learning_rate : float
    init : {"spectral", "pca", "random"} or array of shape (n_samples, n_components)
    min_dist, spread : float
        How close points may come, and the scale on which their similarity then falls.
    repulsion_strength : float
    negative_sample_rate : int
        How many random points push a point away each time that an edge pulls it.
    random_state : int or RandomState, optional
        By default every fit starts alike.
    verbose : bool, optional
        Show a progress bar. By default one appears on a terminal after two seconds.
    n_jobs
        Accepted, and without effect: torch's thread count applies.

    Attributes
    ----------
    embedding_ : (n_samples, n_components)
    graph_ : sparse array of shape (n_samples, n_samples)
        The symmetric weights. Of equal rows, only the first has edges.

    Examples
    --------
    >>> UMAP().fit_transform(torch.randn(50, 8)).shape
    torch.Size([50, 2])
    """

    _constraints: ClassVar = Map._constraints | {
        "n_neighbors": [Interval(numbers.Integral, 2, None, closed="left")],
        "n_epochs": [Interval(numbers.Integral, 0, None, closed="left"), None],
        "learning_rate": [Interval(numbers.Real, 0, None, closed="neither")],
        "init": [StrOptions({"spectral", "pca", "random"}), "array-like"],
        "min_dist": [Interval(numbers.Real, 0, None, closed="left")],
        "spread": [Interval(numbers.Real, 0, None, closed="neither")],
        "repulsion_strength": [Interval(numbers.Real, 0, None, closed="left")],
        "negative_sample_rate": [Interval(numbers.Integral, 0, None, closed="left")],
    }

    def __init__(
        self,
        n_neighbors: int = 15,
        n_components: int = 2,
        *,
        metric: str = "euclidean",
        n_epochs: int | None = None,
        learning_rate: float = 1.0,
        init: Any = "spectral",
        min_dist: float = 0.1,
        spread: float = 1.0,
        repulsion_strength: float = 1.0,
        negative_sample_rate: int = 5,
        random_state: Any = None,
        verbose: bool | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.n_components = n_components
        self.metric = metric
        self.n_epochs = n_epochs
        self.learning_rate = learning_rate
        self.init = init
        self.min_dist = min_dist
        self.spread = spread
        self.repulsion_strength = repulsion_strength
        self.negative_sample_rate = negative_sample_rate
        self.random_state = random_state
        self.verbose = verbose
        self.n_jobs = n_jobs

    def _check_rows(self, count: int) -> None:
        if self.min_dist > self.spread:
            raise ValueError(f"min_dist ({self.min_dist}) must be at most spread ({self.spread})")
        if self.n_neighbors > count:
            raise ValueError(
                f"n_neighbors ({self.n_neighbors}) must be at most n_samples ({count})"
            )
        k, byte = self.n_neighbors, torch.empty(0, dtype=torch.uint8, device="cpu")
        check_fits(
            f"{k:,} neighbours of {count:,} rows", int(count * k * _BYTES_PER_NEIGHBOUR), byte
        )

    def _start(
        self, distinct: Distinct, order: np.ndarray, graph: Any, random: np.random.Generator
    ) -> np.ndarray:
        shape = len(order), self.n_components
        if not isinstance(self.init, str):
            start = self._given_start(distinct)[order]
        elif self.init == "random":
            start = random.random(shape)
        else:
            start = principal_components(distinct.rows, shape[1], self.metric == "cosine")[order]
            start = spectral_layout(graph, start, random) if self.init == "spectral" else start
        start = start - start.min(0)
        sides = start.max(0)
        return _START_SIDE * start / np.where(
            sides > 0, sides, 1
        ) + _JITTER * random.standard_normal(shape)

    def _lay_out(self, distinct: Distinct, random: np.random.Generator, bar: Any) -> np.ndarray:
        n, rows = len(distinct.firsts), len(distinct.inverse)
        self._a, self._b = _fit_curve(self.min_dist, self.spread)
        self.graph_ = scipy.sparse.csr_array((rows, rows), dtype=np.float32)
        if n == 1:
            return np.zeros((1, self.n_components))
        order, graph = _fuzzy_union(
            distinct.rows, min(self.n_neighbors, n) - 1, self.metric == "cosine"
        )
        pairs, places = graph.tocoo(), distinct.firsts[order].astype(graph.indices.dtype)
        self.graph_ = scipy.sparse.csr_array(
            (pairs.data, (places[pairs.row], places[pairs.col])), (rows, rows)
        )

        default_epochs = _EPOCHS_IF_SMALL if n <= _SMALL_TABLE else _EPOCHS_IF_LARGE
        bar.total = epochs = default_epochs if self.n_epochs is None else int(self.n_epochs)
        forces = Forces(
            self._a,
            self._b,
            float(self.repulsion_strength),
            int(self.negative_sample_rate),
            float(self.learning_rate),
            epochs,
        )
        layout = Layout(pairs, self._start(distinct, order, graph, random), forces, random)
        for _ in range(epochs):
            layout.advance()
            bar.update()
        return layout.positions[np.argsort(order)]

    def _attachment(self) -> tuple[int, float, float]:
        return min(self.n_neighbors, _MOST_ANCHORS), self._a, self._b

    def _weigh(self, distances: Tensor) -> Tensor:
        return memberships(distances)
