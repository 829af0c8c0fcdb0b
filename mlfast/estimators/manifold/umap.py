"""`UMAP`, with the main parameters of umap-learn."""

import numbers
from typing import Any, ClassVar

import numpy as np
import scipy.optimize
import scipy.sparse
from torch import Tensor

from mlfast.estimators.manifold.base import POSITIVE, Map
from mlfast.estimators.manifold.points import Distinct
from mlfast.estimators.manifold.starts import principal_components, spectral_layout
from mlfast.kernels.cpu.embedding.affinities import memberships
from mlfast.kernels.cpu.embedding.sampling import Forces, Layout
from mlfast.sklearn_internals import Interval, StrOptions

_SMALL_TABLE, _EPOCHS_IF_SMALL, _EPOCHS_IF_LARGE = 10_000, 500, 200
_START_SIDE, _JITTER = 10.0, 1e-4
_MOST_ANCHORS = 30  # of a new row


def _fit_curve(min_dist: float, spread: float) -> tuple[float, float]:
    """a and b, so that 1 / (1 + a r^2b) is about 1 up to `min_dist`, and then falls by `spread`."""
    r = np.linspace(0, 3, 300)[1:]  # in units of the spread
    wanted = np.exp(-np.maximum(r - min_dist / spread, 0))
    (a, b), _ = scipy.optimize.curve_fit(lambda r, a, b: 1 / (1 + a * r ** (2 * b)), r, wanted)
    return float(a / spread ** (2 * b)), float(b)


def _fuzzy_union(directed: Any) -> Any:
    """The chance that either of two rows names the other."""
    opposite = directed.T.tocsr()
    directed = opposite.T.tocsr()  # with sorted columns, which SciPy merges faster
    graph = directed + opposite - directed * opposite
    np.minimum(graph.data, 1, out=graph.data)  # rounding may exceed it
    return graph


def _filling_the_square(start: np.ndarray) -> np.ndarray:
    columns = (column - column.min() for column in start.T)
    return np.stack([column * (_START_SIDE / (column.max() or 1)) for column in columns], 1)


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
    >>> UMAP().fit_transform(np.random.rand(50, 8)).shape
    (50, 2)
    """

    _constraints: ClassVar = Map._constraints | {
        "n_neighbors": [Interval(numbers.Integral, 2, None, closed="left")],
        "n_epochs": [Interval(numbers.Integral, 0, None, closed="left"), None],
        "learning_rate": [POSITIVE],
        "init": [StrOptions({"spectral", "pca", "random"}), "array-like"],
        "min_dist": [Interval(numbers.Real, 0, None, closed="left")],
        "spread": [POSITIVE],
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

    def _check_settings(self, rows: int) -> None:
        if self.min_dist > self.spread:
            raise ValueError(f"min_dist ({self.min_dist}) must be at most spread ({self.spread})")
        if self.n_neighbors > rows:
            raise ValueError(f"n_neighbors ({self.n_neighbors}) must be at most n_samples ({rows})")

    def _neighbour_count(self, rows: int) -> int:
        return int(min(self.n_neighbors, rows)) - 1

    def _start(
        self, distinct: Distinct, order: np.ndarray, graph: Any, random: np.random.Generator
    ) -> np.ndarray:
        if not isinstance(self.init, str):
            return self._given_start(distinct)[order]
        if self.init == "random":
            return random.random((len(order), self.n_components))
        scores = principal_components(distinct.rows, self.n_components, self.metric == "cosine")
        return (
            scores[order] if self.init == "pca" else spectral_layout(graph, scores[order], random)
        )

    def _forces(self, n: int) -> Forces:
        default_epochs = _EPOCHS_IF_SMALL if n <= _SMALL_TABLE else _EPOCHS_IF_LARGE
        epochs = default_epochs if self.n_epochs is None else int(self.n_epochs)
        pushes = float(self.repulsion_strength), int(self.negative_sample_rate)
        return Forces(self._a, self._b, *pushes, float(self.learning_rate), epochs)

    def _lay_out(self, distinct: Distinct, random: np.random.Generator) -> np.ndarray:
        n, shape = len(distinct.firsts), (len(distinct.inverse),) * 2
        self._a, self._b = _fit_curve(self.min_dist, self.spread)
        if n == 1:
            self.graph_ = scipy.sparse.csr_array(shape, dtype=np.float32)
            return np.zeros((1, self.n_components))
        order, directed = self._directed_graph(distinct, memberships)
        graph, forces = _fuzzy_union(directed), self._forces(n)
        start = _filling_the_square(self._start(distinct, order, graph, random))
        start += _JITTER * random.standard_normal(start.shape)
        edges, rows = graph.tocoo(), distinct.firsts[order].astype(graph.indices.dtype)
        self.graph_ = scipy.sparse.csr_array(
            (edges.data, (rows[edges.row], rows[edges.col])), shape
        )
        layout = Layout(edges, start, forces, random)
        with self._progress_bar(forces.epochs, "epoch") as bar:
            for _ in range(forces.epochs):
                layout.advance()
                bar.update()
        return layout.positions[np.argsort(order)]

    def _attachment(self) -> tuple[int, float, float]:
        return min(self.n_neighbors, _MOST_ANCHORS), self._a, self._b

    def _weigh_anchors(self, distances: Tensor) -> Tensor:
        return memberships(distances)
