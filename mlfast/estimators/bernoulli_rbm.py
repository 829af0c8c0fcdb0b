"""`BernoulliRBM`, with scikit-learn's interface."""

from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn import neural_network
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data
from torch import Tensor

from mlfast import ops
from mlfast.arrays import as_tensor
from mlfast.estimators.base import Transformer
from mlfast.models.rbm.model import INITIAL_SPREAD
from mlfast.ops.product import linear
from mlfast.ops.rbm.ascent import Ascent
from mlfast.ops.rbm.units import BERNOULLI
from mlfast.tables import Table
from mlfast.training.data import row_major
from mlfast.training.sampling import even_sizes


def _generator(random: np.random.RandomState) -> torch.Generator:
    return torch.Generator().manual_seed(int(random.randint(2**31)))


class BernoulliRBM(Transformer):
    """An RBM trained by persistent contrastive divergence, with scikit-learn's parameters.

    Unlike scikit-learn's, it refuses values outside [0, 1]. For more control see `models.RBM`.

    Attributes
    ----------
    components_ : array of shape (n_components, n_features)
    intercept_hidden_, intercept_visible_ : array
    v_samples_ : array of shape (batch_size, n_features)
        The persistent chains.

    Examples
    --------
    >>> BernoulliRBM(2, random_state=0).fit_transform(np.eye(4)).shape
    (4, 2)
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = (
        neural_network.BernoulliRBM._parameter_constraints
    )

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
        self._train(table, self.batch_size, self.n_iter)
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Take one step, with all of `X` as the batch."""
        table = self._read_for_training(X, is_first=not hasattr(self, "components_"))
        self._train(table, table.n, 1)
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
        table, scores = self._read(X), []
        generator, parameters = (
            _generator(check_random_state(self.random_state)),
            self._parameters(table),
        )
        for rows in table.blocks():
            unit = torch.randint(table.d, (len(rows), 1), generator=generator).to(table.device)
            flipped = rows.scatter(1, unit, 1 - rows.gather(1, unit))
            gap = ops.free_energy(flipped, *parameters) - ops.free_energy(rows, *parameters)
            scores.append(table.d * torch.nn.functional.logsigmoid(gap))
        return table.like(torch.cat(scores))

    def _table(self, X: Any) -> Table:
        table = Table(X)
        for rows in table.blocks():
            BERNOULLI.check_values("X", rows)
        return table

    def _read(self, X: Any) -> Table:
        check_is_fitted(self)
        table = self._table(X)
        validate_data(self, X, reset=False, skip_check_array=True)
        return table

    def _read_for_training(self, X: Any, is_first: bool) -> Table:
        self._validate_params()
        table = self._table(X)
        validate_data(self, X, reset=is_first, skip_check_array=True)
        if is_first:
            self.random_state_ = check_random_state(self.random_state)
            weight = torch.from_numpy(
                self.random_state_.normal(0, INITIAL_SPREAD, (table.d, self.n_components))
            )
            self._store(
                table.dtype,
                weight,
                torch.zeros(table.d),
                torch.zeros(self.n_components),
                torch.full((self.batch_size, table.d), 0.5),
            )
        return table

    def _parameters(self, table: Table) -> tuple[Tensor, Tensor, Tensor]:
        arrays = self.components_.T, self.intercept_visible_, self.intercept_hidden_
        weight, visible_bias, hidden_bias = (
            as_tensor("parameter", x).to(table.device, table.dtype) for x in arrays
        )
        return weight, visible_bias, hidden_bias

    def _store(self, dtype: torch.dtype, *tensors: Tensor) -> None:
        weight, self.intercept_visible_, self.intercept_hidden_, self.v_samples_ = (
            x.to("cpu", dtype).numpy() for x in tensors
        )
        self.components_ = weight.T

    def _train(self, table: Table, batch_size: int, passes: int) -> None:
        from tqdm.auto import trange

        weight, visible_bias, hidden_bias = (x.clone() for x in self._parameters(table))
        generator = _generator(self.random_state_)
        ascent = Ascent((weight, visible_bias, hidden_bias), BERNOULLI, generator=generator)
        chains = as_tensor("chains", self.v_samples_).to(weight, copy=True)
        most_rows = ascent.rows_at_once(batch_size, chains, 1)
        for _ in trange(passes, disable=not self.verbose, unit="pass"):
            for block in map(row_major, table.blocks(multiple=batch_size)):
                for rows in torch.arange(len(block), device=block.device).split(most_rows):
                    sizes = even_sizes(len(rows), batch_size)
                    ascent.run(block.detach(), None, rows, sizes, chains, 1, self.learning_rate)
        self._store(table.dtype, *ascent.parameters, chains)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)
