"""Whole training steps of a stack of linear layers."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from mlfast.kernels.cpu.mlp import recipe as terms
from mlfast.kernels.cpu.mlp.recipe import Batches, Outcome, Recipe, Rule, table_of
from mlfast.ops import optimizers
from mlfast.ops.dispatch.backends import choose_kernel
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.product import linear
from mlfast.ops.rbm.gibbs import draw_seed

#: Takes the batches' rows end to end, and their sizes. Returns the sums of the rows' losses and of
#: their hits, each times the row's weight.
type Steps = Callable[[Tensor, list[int]], tuple[Tensor, Tensor]]

#: Rows times weights in one launch: about a second, after which Python can report and be stopped.
WORK_AT_ONCE = 1 << 35

_MOST_ROWS = 4096  # the kernel pads each row, which for a whole table would take much memory
_MOST_WEIGHTS = 1 << 24  # with more, too few steps share the cost of packing them
# Rows times weights. Above it a step is all matrix products, at which torch may be as fast.
_MOST_PRODUCTS = 10**8

_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    terms.IDENTITY: lambda fields: fields,
    terms.RELU: torch.relu_,
    terms.SIGMOID: torch.sigmoid_,
    terms.TANH: torch.tanh_,
}
_LOSSES: dict[int, Callable[[Tensor, Tensor], Tensor]] = {
    terms.SOFTMAX: lambda z, y: F.cross_entropy(z, y[:, 0].long(), reduction="none"),
    terms.LOGISTIC: lambda z, y: F.binary_cross_entropy_with_logits(z, y, reduction="none").sum(1),
    terms.SQUARED: lambda z, y: (z - y).square().sum(1) / 2,
    terms.POISSON: lambda z, y: (z.exp() - y * z).sum(1),
}


def forward(x: Tensor, parameters: Sequence[Tensor], activation: int) -> Tensor:
    """The last layer's fields. `parameters` are weights and biases in turn; `x` may be sparse."""
    for index, (weight, bias) in enumerate(zip(parameters[::2], parameters[1::2], strict=True)):
        x = _ACTIVATIONS[activation](x) if index else x
        x = torch.addmm(bias, x, weight.T) if x.is_sparse else linear(x, weight, bias)
    return x


class PlainStepper:
    """The kernel's `Stepper` in torch, without dropout, clipping, decay or hits.

    It works on `state` itself, and `x` may be sparse.
    """

    def __init__(self, state: Sequence[Sequence[Tensor]], recipe: Recipe) -> None:
        self.state, self.recipe = state, recipe

    def load(self) -> None:
        """There is no copy to bring up to date."""

    store = load

    def run(self, batches: Batches, rules: Tensor) -> Outcome:
        """Take a step for each batch and row of `rules`."""
        losses, squares = [], []
        for rows, row in zip(batches.rows.split(batches.sizes.tolist()), rules, strict=True):
            rule = Rule(*row.tolist())
            x, y, weights = (column.index_select(0, rows) for column in batches[:3])
            with torch.enable_grad():
                leaves = [parameter.detach().requires_grad_() for parameter in self.state[0]]
                fields = forward(x, leaves, self.recipe.activation)
                losses.append(weights * _LOSSES[self.recipe.loss](fields, y))
                squares.append(sum(weight.square().sum() for weight in leaves[::2]))
                total = rule.scale * losses[-1].sum() + rule.penalty / 2 * squares[-1]
                gradients = torch.autograd.grad(total, leaves)
            for gradient, *tensors in zip(gradients, *self.state, strict=True):
                self._update(rule, rule.gain * gradient, *tensors)
        return Outcome(torch.cat(losses).detach(), None, torch.stack(squares).detach().double())  # type: ignore[arg-type]

    def _update(self, rule: Rule, slope: Tensor, weight: Tensor, *moments: Tensor) -> None:
        if self.recipe.method == terms.ADAM:
            mean = moments[0].lerp_(slope, 1 - rule.momentum)
            square = moments[1].lerp_(slope.square_(), 1 - rule.beta2)
            weight.addcdiv_(mean, square.sqrt().add_(rule.eps), value=-rule.rate)
            return
        velocity = moments[0].mul_(rule.momentum).add_(slope)
        looks_ahead = self.recipe.method == terms.NESTEROV
        weight.sub_(slope + rule.momentum * velocity if looks_ahead else velocity, alpha=rule.rate)


@planned
def _kernel_for(parameters: Sequence[Tensor], rows: int, obstacle: str | None) -> Plan:
    """The plan gives the kernel's `Stepper` class, or None where torch serves."""

    def wins() -> bool:
        from mlfast.kernels.cpu.target import OUTRUNS_BLAS

        weights = sum(map(Tensor.numel, parameters))
        fits = rows <= _MOST_ROWS and weights <= _MOST_WEIGHTS
        return fits and (OUTRUNS_BLAS or rows * weights <= _MOST_PRODUCTS)

    if not choose_kernel("MLP step", *parameters, wins=wins, obstacle=obstacle):
        return lambda *_: None
    from mlfast.kernels.cpu.mlp.stepper import Stepper

    return lambda *_: Stepper


def stepper(
    state: Sequence[Sequence[Tensor]], recipe: Recipe, most_rows: int, obstacle: str | None
) -> Any:
    """The kernel's `Stepper`, or a `PlainStepper` if that is faster or there is an obstacle."""
    kernel = _kernel_for(state[0], most_rows, obstacle)
    return PlainStepper(state, recipe) if kernel is None else kernel(state, recipe, most_rows)


class Job(NamedTuple):
    """An epoch that `Trainer` would otherwise run through autograd."""

    optimizer: Optimizer
    x: Tensor
    y: Tensor
    weights: Tensor | None
    is_regression: bool  # by the mean squared error, and otherwise cross-entropy
    most_rows: int
    clip_norm: float | None


class Stack(NamedTuple):
    """A model's linear layers. `obstacle` is its reason not to fuse, if it has one."""

    parameters: list[Tensor]  # each layer's weight and bias in turn
    activation: int
    dropout: float
    obstacle: str | None


def _misfit(parameters: Sequence[Tensor], job: Job) -> str | None:
    if len({tensor.dtype for tensor in (job.x, *parameters)}) > 1:
        return "the layers' dtypes differ"
    widths = [job.x[0].numel(), *map(len, parameters[1::2])]
    if [p.shape[::-1] for p in parameters[::2]] != list(itertools.pairwise(widths)):
        return "the layers' shapes do not fit"
    if job.y[0].numel() != (widths[-1] if job.is_regression else 1) or job.y[0].squeeze().ndim > 1:
        return "the targets' shape does not fit"
    return None


def _check_batches(job: Job, rows: Tensor, outputs: int) -> None:
    """The kernel trusts them, and a callback may have written to the labels."""
    if int(rows.min()) < 0 or int(rows.max()) >= len(job.x):
        raise IndexError(f"the sampler must give rows from 0 to {len(job.x) - 1}")
    if not job.is_regression:
        (lowest, highest), classes = job.y.index_select(0, rows).aminmax(), max(2, outputs)
        if lowest < 0 or highest >= classes:
            raise ValueError(f"y must be labels below {classes}, got {lowest} to {highest}")


def fused_steps(stack: Stack, job: Job) -> Steps | None:
    """Return a function that does what autograd and the optimiser would, or None if they must."""
    parameters, optimizer = stack.parameters, job.optimizer
    obstacle = stack.obstacle or optimizers.obstacle(optimizer, parameters)
    new_stepper = _kernel_for(parameters, job.most_rows, obstacle or _misfit(parameters, job))
    if new_stepper is None:
        return None
    x, outputs = job.x.reshape(len(job.x), -1), len(parameters[-1])
    weights = x.new_ones(1).expand(len(x)) if job.weights is None else job.weights
    loss, factor = (terms.SQUARED, 2 / outputs) if job.is_regression else (terms.SOFTMAX, 1)
    clip_norm = math.inf if job.clip_norm is None else job.clip_norm
    recipe = Recipe(stack.activation, loss, optimizers.method(optimizer), stack.dropout, clip_norm)

    @torch.no_grad()
    def take_steps(rows: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
        _check_batches(job, rows, outputs)
        counts = np.array(sizes)
        y = job.y.reshape(len(x), -1).to(x.dtype)
        seed = tuple(draw_seed(x, None).tolist()) if stack.dropout else (0, 0)
        moments, rule = optimizers.advance(optimizer, parameters, len(sizes))
        kernel = new_stepper([parameters, *moments], recipe, max(sizes))
        batches = Batches(x, y, weights, rows, torch.from_numpy(counts))
        outcome = kernel.run(
            batches, table_of(rule._replace(scale=factor / counts), len(sizes)), seed
        )
        kernel.store()
        losses, hits = (values.sum(dtype=torch.float64) for values in outcome[:2])
        return factor * losses, hits

    return take_steps
