"""The solvers "sgd" and "adam", with scikit-learn's schedules, stopping and order of rows."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from torch import Tensor

from mlfast.estimators.mlp.problem import Descent, Problem
from mlfast.kernels.cpu.mlp.recipe import ADAM, NESTEROV, SGD, Rule
from mlfast.training.sampling import even_sizes

_AUTOMATIC_BATCH = 200
_SLOWDOWN, _LOWEST_RATE = 5, 1e-6  # of the schedule "adaptive"
_MOST_ROWS_AT_ONCE = 1 << 18  # over several epochs, which by then share a launch's cost


class Run:
    """One call of `fit` or `partial_fit`. It changes `parameters` and the model's records.

    What `partial_fit` goes on from is the model's `_optimizer`: a dict, so that it can be saved.
    """

    def __init__(
        self,
        model: Any,
        problem: Problem,
        parameters: list[Tensor],
        random: np.random.RandomState,
        is_partial: bool,
    ) -> None:
        self.model, self.problem, self.parameters = model, problem, parameters
        self.random, self.is_partial = random, is_partial
        self.rows, self.held_out = self._split()
        if model.batch_size != "auto" and model.batch_size > len(self.rows):
            warnings.warn("`batch_size` is larger than sample size, and is clipped", stacklevel=2)
        wanted = _AUTOMATIC_BATCH if model.batch_size == "auto" else int(model.batch_size)
        self.sizes = np.array(even_sizes(len(self.rows), min(wanted, len(self.rows))))

        old = getattr(model, "_optimizer", None)
        if not (is_partial and old and old["solver"] == model.solver):
            count = 2 if model.solver == "adam" else 1
            moments = [[np.zeros(p.shape) for p in parameters]] * count
            old = {"solver": model.solver, "moments": moments, "steps": 0, "slowdown": 1}
        dtype = problem.y.dtype
        moments = [[moment.astype(dtype) for moment in group] for group in old["moments"]]
        self.optimizer = model._optimizer = old | {"moments": moments}
        state = [parameters, *(list(map(torch.from_numpy, group)) for group in moments)]
        method = ADAM if model.solver == "adam" else NESTEROV if model.nesterovs_momentum else SGD
        self.descent = Descent(problem, state, method, int(self.sizes[0]))
        self.best = [parameter.clone() for parameter in parameters] if model.early_stopping else []

    def _split(self) -> tuple[np.ndarray, Any]:
        model, problem, rows = self.model, self.problem, np.arange(len(self.problem.y))
        if not model.early_stopping:
            return rows, None
        rows, held = train_test_split(
            rows,
            random_state=self.random,
            test_size=model.validation_fraction,
            stratify=model._strata(problem.y),
        )
        if len(held) < 2:
            raise ValueError(
                "The validation set is too small. Increase 'validation_fraction' or the size of "
                "your dataset."
            )
        return rows, (problem.x[held], problem.y[held], problem.weights[held])

    def train(self) -> None:
        """Run epochs until they no longer improve, or Ctrl-C is pressed."""
        model, has_stopped = self.model, False
        model.n_iter_, most = 0, 1 if self.is_partial else model.max_iter
        try:
            while not has_stopped and model.n_iter_ < most:
                for loss in self._epochs(min(most - model.n_iter_, self._certain_epochs())):
                    has_stopped = self._end_epoch(loss)
            if not (has_stopped or self.is_partial):
                warnings.warn(
                    f"Stochastic Optimizer: Maximum iterations ({most}) reached and the "
                    "optimization hasn't converged yet.",
                    ConvergenceWarning,
                    stacklevel=2,
                )
        except KeyboardInterrupt:
            warnings.warn("Training interrupted by user.", stacklevel=2)
        self.descent.store()
        for parameter, best in zip(self.parameters, self.best, strict=False):
            parameter.copy_(best)

    def _certain_epochs(self) -> int:
        """How many will run at the planned rates whatever their losses, and fit in one launch."""
        model = self.model
        if model.early_stopping:
            return 1
        patience = model.n_iter_no_change + 1 - model._no_improvement_count
        steps = self.descent.steps_at_once // len(self.sizes)
        return max(1, int(min(patience, steps, _MOST_ROWS_AT_ONCE // len(self.rows))))

    def _epochs(self, count: int) -> list[float]:
        """Train, and return each epoch's loss."""
        problem, orders = self.problem, np.empty((count, len(self.rows)), np.int64)
        for order in orders:
            if self.model.shuffle:
                self.random.shuffle(self.rows)
            order[:] = self.rows
        rows, sizes = orders.ravel(), np.tile(self.sizes, count)
        starts = sizes.cumsum() - sizes
        masses = np.add.reduceat(problem.weights[rows], starts, dtype=np.float64)
        scales = np.divide(1, masses, out=np.zeros(len(sizes)), where=masses != 0)
        rule = self._rule(count)._replace(scale=scales, penalty=problem.alpha * scales)
        losses, squares = self.descent.run(rows, sizes, rule)
        self.optimizer["steps"] += len(sizes)
        sums = np.add.reduceat(problem.reported(losses, rows), starts) + problem.alpha / 2 * squares
        with np.errstate(invalid="ignore"):  # a loss that has diverged is reported later
            return ((sums * scales * sizes).reshape(count, -1).sum(1) / len(self.rows)).tolist()

    def _rule(self, epochs: int) -> Rule:
        model, taken = self.model, self.optimizer["steps"]
        if model.solver == "adam":
            count = taken + np.arange(1.0, epochs * len(self.sizes) + 1)
            correction = np.sqrt(1 - model.beta_2**count) / (1 - model.beta_1**count)
            rate = model.learning_rate_init * correction
            return Rule(rate, momentum=model.beta_1, beta2=model.beta_2, eps=model.epsilon)
        rates = np.full(epochs, model.learning_rate_init / self.optimizer["slowdown"])
        if model.learning_rate == "invscaling":
            seen = model.t_ + len(self.rows) * np.arange(epochs)
            seen[0] *= taken > 0  # a new optimiser starts at the full rate
            rates /= (seen + 1.0) ** model.power_t
        return Rule(1.0, gain=rates.repeat(len(self.sizes)), momentum=model.momentum)

    def _end_epoch(self, loss: float) -> bool:
        """Record an epoch, and return whether it is the last."""
        model = self.model
        model.n_iter_, model.t_, model.loss_ = (
            model.n_iter_ + 1,
            model.t_ + len(self.rows),
            loss,
        )
        model.loss_curve_.append(loss)
        self._say(f"Iteration {model.n_iter_}, loss = {loss:.8f}")
        if not math.isfinite(loss):
            return True
        if model.early_stopping:
            has_improved = self._validate()
        else:
            has_improved = loss <= model.best_loss_ - model.tol
            model.best_loss_ = min(loss, model.best_loss_)
        model._no_improvement_count = 0 if has_improved else model._no_improvement_count + 1
        return model._no_improvement_count > model.n_iter_no_change and self._gives_up()

    def _validate(self) -> bool:
        model = self.model
        self.descent.store()
        score = model._validation_score(self.parameters, *self.held_out)
        model.validation_scores_.append(score)
        self._say(f"Validation score: {score:f}")
        has_improved = score >= model.best_validation_score_ + model.tol
        if score > model.best_validation_score_:
            model.best_validation_score_ = score
            self.best = [parameter.clone() for parameter in self.parameters]
        return has_improved

    def _gives_up(self) -> bool:
        """Stop, unless the schedule can still lower the rate."""
        model = self.model
        measure = "Validation score" if model.early_stopping else "Training loss"
        reason = (
            f"{measure} did not improve more than tol={model.tol:f} for "
            f"{model.n_iter_no_change} consecutive epochs."
        )
        rate = model.learning_rate_init / self.optimizer["slowdown"]
        if (model.solver, model.learning_rate) != ("sgd", "adaptive") or rate <= _LOWEST_RATE:
            self._say(f"{reason} Stopping.")
            return True
        self.optimizer["slowdown"] *= _SLOWDOWN
        model._no_improvement_count = 0
        self._say(f"{reason} Setting learning rate to {rate / _SLOWDOWN:f}")
        return False

    def _say(self, text: str) -> None:
        if self.model.verbose:
            print(text)
