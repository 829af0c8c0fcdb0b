"""What `TSNE` and `UMAP` share: their input, their results, and `transform`."""

import numbers
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
import torch
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from mlfast.arrays import as_tensor, check_finite
from mlfast.estimators.base import Transformer
from mlfast.estimators.manifold import points
from mlfast.estimators.manifold.placement import place
from mlfast.estimators.manifold.points import Distinct
from mlfast.ops.checks import check_fits
from mlfast.ops.neighbors import METRICS
from mlfast.sklearn_internals import Interval, StrOptions
from mlfast.tables import Table

POSITIVE = Interval(numbers.Real, 0, None, closed="neither")
_MOST_COMPONENTS = 128
_WORDS_PER_NEIGHBOUR = 8  # of 4 bytes, while the graph is made symmetric
_PATIENCE = 2  # seconds, after which a stage shows its progress unasked


def _whole(X: Any) -> Any:
    """A map needs all rows at once."""
    if not isinstance(X, DataLoader):
        return X.detach() if isinstance(X, Tensor) else X
    batches = [(batch[0] if isinstance(batch, (tuple, list)) else batch).flatten(1) for batch in X]
    if not batches:
        raise ValueError("X must have at least one batch, got an empty DataLoader")
    return torch.cat(batches)


def _as_result(values: np.ndarray, table: Table) -> Any:
    return table.like(torch.from_numpy(values).to(table.device, table.dtype))


class Map(Transformer):
    """A subclass lays out the distinct rows, and says how a new row is drawn to its neighbours."""

    _constraints: ClassVar[dict[str, Any]] = {
        "n_components": [Interval(numbers.Integral, 1, _MOST_COMPONENTS, closed="both")],
        "metric": [StrOptions(set(METRICS))],
        "random_state": ["random_state"],
        "verbose": ["verbose", None],
        "n_jobs": [numbers.Integral, None],
    }
    n_components: int
    metric: str
    init: Any
    random_state: Any
    verbose: Any

    def _check_settings(self, rows: int) -> None:
        """Refuse those that contradict each other, or need more rows."""
        raise NotImplementedError

    def _neighbour_count(self, rows: int) -> int:
        raise NotImplementedError

    def _lay_out(self, distinct: Distinct, random: np.random.Generator) -> np.ndarray:
        """The distinct rows' positions. Also sets the attributes that only this class has."""
        raise NotImplementedError

    def _attachment(self) -> tuple[int, float, float]:
        """How many neighbours place a new row, and a and b of the similarity 1 / (1 + a r^2b)."""
        raise NotImplementedError

    def _weigh_anchors(self, distances: Tensor) -> Tensor:
        """The weights of a new row's neighbours."""
        raise NotImplementedError

    def _progress_bar(self, total: int, unit: str) -> Any:
        hidden, delay = (None, _PATIENCE) if self.verbose is None else (not self.verbose, 0)
        return tqdm(desc=type(self).__name__, total=total, unit=unit, disable=hidden, delay=delay)

    def _directed_graph(
        self, distinct: Distinct, weigh: Callable[[Tensor], Tensor]
    ) -> tuple[np.ndarray, Any]:
        """An order of the rows, and in that order the CSR matrix of their neighbours' weights."""
        n = len(distinct.firsts)
        k, is_cosine = self._neighbour_count(n), self.metric == "cosine"
        with self._progress_bar(n, "row") as bar:
            order, found = points.own_neighbours(distinct.rows, k, is_cosine, bar.update)
            bar.update(n - bar.n)
        index_type = np.int32 if 2 * n * k < 2**31 else np.int64
        columns = found.indices.numpy().astype(index_type).ravel()
        starts = np.arange(0, n * k + 1, k, dtype=index_type)
        weights = weigh(found.distances).numpy().ravel()
        return order, scipy.sparse.csr_array((weights, columns, starts), (n, n))

    def _given_start(self, distinct: Distinct) -> np.ndarray:
        start, shape = as_tensor("init", self.init), (len(distinct.inverse), self.n_components)
        if start.shape != shape:
            raise ValueError(f"init must have shape {shape}, got {tuple(start.shape)}")
        check_finite("init", start)
        return start.cpu().double().numpy()[distinct.firsts]

    def fit(self, X: Any, y: Any = None) -> Self:
        """Map the rows of `X`, (samples, features). An error or Ctrl-C changes nothing."""
        self._check_parameters()
        X, fitted = _whole(X), type(self)(**self.get_params())
        table = Table(X, min_rows=2)
        validate_data(fitted, X, skip_check_array=True)
        self._check_settings(table.n)
        k = self._neighbour_count(table.n)
        work = f"a graph of {table.n:,} rows with {k:,} neighbours each"
        check_fits(work, int(table.n * k * _WORDS_PER_NEIGHBOUR), torch.FloatTensor())
        distinct = points.distinct(points.read(table))
        seeds = check_random_state(0 if self.random_state is None else self.random_state)
        random = np.random.default_rng(seeds.randint(1 << 32, size=4, dtype=np.uint32))
        positions = fitted._lay_out(distinct, random).astype(np.float32)
        if not np.isfinite(positions).all():
            raise ValueError("the map has left float32's range: lower learning_rate, or scale init")
        fitted.embedding_ = _as_result(positions[distinct.inverse], table)
        fitted._rows, fitted._positions = distinct.rows, positions
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(vars(fitted))
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit, and return a copy of `embedding_`."""
        embedding = self.fit(X).embedding_
        return embedding.clone() if isinstance(embedding, Tensor) else embedding.copy()

    def transform(self, X: Any) -> Any:
        """Place each row among its nearest fitted rows, which stay where they are.

        A row's place does not depend on the other rows of `X`. One at distance 0 from a fitted row
        gets that row's point.
        """
        check_is_fitted(self)
        X = _whole(X)
        table = Table(X)
        validate_data(self, X, reset=False, skip_check_array=True)
        queries = points.read(table, like=self._rows)
        k, a, b = self._attachment()
        k = min(k, len(self._positions))
        found = points.neighbours_among(self._rows, queries, k, self.metric == "cosine")
        indices, weights = found.indices.numpy(), self._weigh_anchors(found.distances).numpy()
        positions = place(self._positions, indices, weights, a, b)
        is_known = found.distances.numpy()[:, 0] == 0
        positions[is_known] = self._positions[indices[is_known, 0]]
        return _as_result(positions, table)

    def __getstate__(self) -> dict[str, Any]:
        """Sparse matrices become plain data, for `mlfast.save`."""
        state = dict(super().__getstate__())
        state["_sparse"] = {
            name: (value.data, value.indices, value.indptr, value.shape)
            for name, value in state.items()
            if scipy.sparse.issparse(value)
        }
        return {name: value for name, value in state.items() if name not in state["_sparse"]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        for name, (*parts, shape) in state.pop("_sparse").items():
            state[name] = scipy.sparse.csr_array(tuple(parts), shape)
            state[name].check_format()  # the kernels trust its indices
        super().__setstate__(state)

    @property
    def _n_features_out(self) -> int:
        return self._positions.shape[1]
