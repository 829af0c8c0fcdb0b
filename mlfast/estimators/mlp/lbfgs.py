"""The solver "lbfgs": SciPy's, on gradients from the fused step."""

import warnings
from typing import Any

import numpy as np
import torch
from scipy import optimize, sparse
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from mlfast.estimators.mlp.problem import Descent, Problem
from mlfast.kernels.cpu.mlp.recipe import SGD, Rule
from mlfast.training.sampling import even_sizes

_ROWS_AT_ONCE = 512  # their activations stay in the cache


def minimize(model: Any, problem: Problem, parameters: list[Tensor]) -> None:
    """Change `parameters`, which are float64, and set the model's `loss_` and `n_iter_`."""
    count, is_sparse = problem.x.shape[0], sparse.issparse(problem.x)
    batch_size = count if is_sparse else min(count, _ROWS_AT_ONCE)
    rows, sizes = np.arange(count), np.array(even_sizes(count, batch_size))
    point = torch.cat([parameter.flatten() for parameter in parameters])
    gradient, lengths = torch.zeros_like(point), list(map(torch.numel, parameters))
    state = [
        [part.view(p.shape) for part, p in zip(flat.split(lengths), parameters, strict=True)]
        for flat in (point, gradient)
    ]
    descent = Descent(problem, state, SGD, batch_size, keeps_sparse=True)
    scale = 1 / problem.weights.sum(dtype=np.float64)
    # At a rate of 0 and a momentum of 1, the velocity adds up the batches' gradients.
    rule = Rule(0.0, scale, problem.alpha * scale * (np.arange(len(sizes)) == 0), momentum=1.0)

    def evaluate(values: np.ndarray) -> tuple[np.ndarray, float]:
        point.numpy()[:], gradient.numpy()[:] = values, 0
        descent.load()
        losses, squares = descent.run(rows, sizes, rule)
        descent.store()
        return losses, problem.alpha / 2 * squares[0]

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        losses, penalty = evaluate(values)
        return scale * (losses.sum() + penalty), gradient.numpy().copy()

    options = {"maxfun": model.max_fun, "maxiter": model.max_iter, "gtol": model.tol}
    start = point.numpy().copy()
    result = optimize.minimize(objective, start, method="L-BFGS-B", jac=True, options=options)
    losses, penalty = evaluate(result.x)
    for parameter, found in zip(parameters, state[0], strict=True):
        parameter.copy_(found)
    model.loss_ = float(scale * (problem.reported(losses, rows).sum() + penalty))
    model.n_iter_ = min(result.nit, model.max_iter)
    if result.status != 0:
        warnings.warn(
            f"lbfgs failed to converge after {model.n_iter_} iteration(s): {result.message}. "
            "Raise max_iter, or scale the data.",
            ConvergenceWarning,
            stacklevel=2,
        )
