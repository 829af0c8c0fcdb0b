"""`BernoulliRBM`, with scikit-learn's interface."""

import time
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn import neural_network
from sklearn.utils.validation import check_is_fitted, check_random_state
from torch import Tensor

from mlfast import ops
from mlfast.arrays import as_tensor
from mlfast.estimators.base import Transformer
from mlfast.models.rbm.model import INITIAL_SPREAD
from mlfast.ops.product import linear
from mlfast.ops.rbm.ascent import Ascent
from mlfast.ops.rbm.units import BERNOULLI
from mlfast.sklearn_internals import constraints_of
from mlfast.tables import Table
from mlfast.training.columns import row_major
from mlfast.training.sampling import even_sizes


def _generator(random: np.random.RandomState) -> torch.Generator:
    return torch.Generator().manual_seed(int(random.randint(2**31)))


def _sample(senders: Tensor, weight: Tensor, bias: Tensor, generator: torch.Generator) -> Tensor:
    """One layer's states, given the other's."""
    means = linear(senders, weight, bias).sigmoid_()
    return (torch.rand(means.shape, generator=generator).to(means) < means).to(means)


class BernoulliRBM(Transformer):
    """An RBM trained by persistent contrastive divergence, with scikit-learn's parameters.

    Unlike scikit-learn's, it refuses to train or sample on values that lie outside [0, 1] by more
    than rounding. For more control see `models.RBM`.

    Attributes
    ----------
    components_ : array of shape (n_components, n_features)
    intercept_hidden_, intercept_visible_ : array
    h_samples_ : array of shape (batch_size, n_components)
        The hidden states of the persistent chains, from which `partial_fit` goes on.
    v_samples_ : array of shape (batch_size, n_features)
        The visible states from which those were drawn.

    Examples
    --------
    >>> BernoulliRBM(2, random_state=0).fit_transform(np.eye(4)).shape
    (4, 2)
    """

    _constraints: ClassVar = constraints_of(neural_network.BernoulliRBM)

    def __init__(
        self,
        n_components: int = 256,
        *,
        learning_rate: float = 0.1,
        batch_size: int = 10,
        n_iter: int = 10,
        verbose: int = 0,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.n_iter = n_iter
        self.verbose = verbose
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train for `n_iter` passes over `X`, in its order. Bad input changes nothing."""
        table = self._read_for_training(X, is_first=True)
        self._train(table, self.batch_size, self.n_iter, self.verbose)
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Take one step, with all of `X` as the batch."""
        table = self._read_for_training(X, is_first=not hasattr(self, "components_"))
        self._train(table, table.n, passes=1, verbose=0)
        return self

    def transform(self, X: Any) -> Any:
        """Return the probability that each hidden unit is on."""
        table = self._read(X)
        weight, _, bias = self._parameters(table)
        return table.like(table.map_blocks(lambda rows: linear(rows, weight.T, bias).sigmoid_()))

    def gibbs(self, v: Any) -> Any:
        """Return the visible units, as booleans, after one Gibbs step from `v`."""
        table, generator = self._read(v), _generator(self.random_state_)
        samples = [
            ops.gibbs(rows, *self._parameters(table), generator=generator)[0]
            for rows in table.blocks()
        ]
        return table.like(torch.cat(samples).bool())

    def score_samples(self, X: Any) -> Any:
        """Estimate each row's pseudo-likelihood from one unit, chosen at random."""
        table = self._read(X)
        return table.like(self._scores(table, self._parameters(table)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "v_samples_" in state and "h_samples_" not in state:  # as in files of format 1
            arrays = state["v_samples_"], state["components_"], state["intercept_hidden_"]
            visible, weight, bias = (as_tensor("parameter", x) for x in arrays)
            self.h_samples_ = _sample(visible, weight, bias, torch.Generator()).numpy()

    def _scores(self, table: Table, parameters: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        generator, scores = _generator(check_random_state(self.random_state)), []
        for rows in table.blocks():
            unit = torch.randint(table.d, (len(rows), 1), generator=generator).to(table.device)
            flipped = rows.scatter(1, unit, 1 - rows.gather(1, unit))
            gap = ops.free_energy(flipped, *parameters) - ops.free_energy(rows, *parameters)
            scores.append(table.d * torch.nn.functional.logsigmoid(gap))
        return torch.cat(scores)

    def _read(self, X: Any) -> Table:
        """Any finite values will do, as a scaler maps unseen rows past [0, 1]."""
        check_is_fitted(self)
        table = Table(X)
        for rows in table.blocks():
            table.require_finite(rows.detach())
        self._check_features(X)
        return table

    def _training_table(self, X: Any) -> Table:
        table = Table(X)
        for rows in table.blocks():
            BERNOULLI.check_values("X", rows)
        return table

    def _read_for_training(self, X: Any, is_first: bool) -> Table:
        self._check_parameters()
        table = self._training_table(X)
        (self._note_features if is_first else self._check_features)(X)
        if is_first:
            self.random_state_ = check_random_state(self.random_state)
            sizes, dtype = (table.d, self.n_components), f"float{8 * table.dtype.itemsize}"
            self.components_ = self.random_state_.normal(0, INITIAL_SPREAD, sizes).astype(dtype).T
            self.intercept_visible_, self.intercept_hidden_ = (np.zeros(n, dtype) for n in sizes)
            self.v_samples_, self.h_samples_ = (
                np.zeros((self.batch_size, n), dtype) for n in sizes
            )
        return table

    def _parameters(self, table: Table) -> tuple[Tensor, Tensor, Tensor]:
        arrays = self.components_.T, self.intercept_visible_, self.intercept_hidden_
        weight, visible_bias, hidden_bias = (
            as_tensor("parameter", x).to(table.device, table.dtype) for x in arrays
        )
        return weight, visible_bias, hidden_bias

    def _store(self, dtype: torch.dtype, *tensors: Tensor) -> None:
        weight, *others = (x.to("cpu", dtype).numpy() for x in tensors)
        self.intercept_visible_, self.intercept_hidden_, self.v_samples_, self.h_samples_ = others
        self.components_ = weight.T

    def _train(self, table: Table, batch_size: int, passes: int, verbose: int) -> None:
        weight, visible_bias, hidden_bias = (x.clone() for x in self._parameters(table))
        generator = _generator(self.random_state_)
        ascent = Ascent((weight, visible_bias, hidden_bias), BERNOULLI, generator=generator)
        hidden = as_tensor("h_samples_", self.h_samples_).to(weight)
        chains = _sample(hidden, weight, visible_bias, generator)
        most_rows = ascent.rows_at_once(batch_size, chains, 1)
        for iteration in range(1, passes + 1):
            start = time.perf_counter()
            for block in map(row_major, table.blocks(multiple=batch_size)):
                for rows in torch.arange(len(block), device=block.device).split(most_rows):
                    sizes = even_sizes(len(rows), batch_size)
                    ascent.run(block.detach(), None, rows, sizes, chains, 1, self.learning_rate)
            if verbose:
                score = self._scores(table, ascent.parameters).mean()
                print(
                    f"[{type(self).__name__}] Iteration {iteration}, "
                    f"pseudo-likelihood = {score:.2f}, time = {time.perf_counter() - start:.2f}s"
                )
        hidden = _sample(chains, weight.T, hidden_bias, generator)
        self._store(table.dtype, *ascent.parameters, chains, hidden)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)
