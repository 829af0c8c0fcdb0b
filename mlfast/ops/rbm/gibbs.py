"""`gibbs`: block Gibbs sampling in a restricted Boltzmann machine."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mlfast.kernels.gibbs_noise import COUNTERS_PER_DRAW, DRAW, NOISE_BITS
from mlfast.kernels.philox import WORD, philox
from mlfast.kernels.sizes import ceil_div
from mlfast.ops.checks import (
    check_count,
    check_fits,
    check_real,
    check_tensors,
    check_values,
    read_scalars,
)
from mlfast.ops.dispatch.backends import choose_kernel, on_gpu
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.dispatch.registry import KernelOp, public_op, unplanned
from mlfast.ops.precision import as_dtype, full_precision, working_dtype
from mlfast.ops.rbm.arguments import as_operands, check_arguments
from mlfast.ops.rbm.units import BERNOULLI, Units, check_units

_MOST_STATES_ON_GPU = 1024  # there, each Potts unit compares all the keys of its group
_MOST_RECORDED_STEPS = 1024  # a recording grows with them, and saves nothing beside so many


def draw_seed(like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Philox's key, on the device of `like`."""
    if generator is None:
        return torch.randint(WORD + 1, (2,), device=like.device)
    return torch.randint(WORD + 1, (2,), generator=generator, device=generator.device).to(
        like.device
    )


def sample(
    units: Units, fields: Tensor, beta: Tensor | float, seed: Tensor, half_step: int
) -> Tensor:
    """Sample units with the random bits that `mlfast.kernels.gibbs_noise` assigns to them."""
    chains, count = fields.shape
    draws = ceil_div(count, DRAW)
    lane = torch.arange(draws * COUNTERS_PER_DRAW, device=fields.device).view(draws, -1)
    chain = torch.arange(chains, device=fields.device)[:, None, None]
    when = torch.full_like(chain, half_step)
    words = philox((lane, chain, when & WORD, when >> 32), (seed[0], seed[1]))
    pairs = [torch.stack(pair, dim=3) for pair in (words[:2], words[2:])]
    return units.sample(fields, beta, torch.cat(pairs, dim=2).flatten(1) >> (32 - NOISE_BITS))


def _reference(
    start: Tensor,
    weight: Tensor,
    visible_bias: Tensor,
    hidden_bias: Tensor,
    clamp: Tensor | None,
    beta: Tensor | None,
    seed: Tensor,
    steps: int,
    kind: str,
    n_states: int,
) -> tuple[Tensor, Tensor]:
    visible, units, factor = start, Units(kind, n_states), 1.0 if beta is None else beta[:, None]
    with full_precision(weight):
        for step in range(steps):
            hidden = sample(
                BERNOULLI, torch.addmm(hidden_bias, visible, weight), factor, seed, 2 * step
            )
            visible = sample(
                units, torch.addmm(visible_bias, hidden, weight.T), factor, seed, 2 * step + 1
            )
            visible = visible if clamp is None else torch.where(clamp, start, visible)
    return visible, hidden


def _gibbs_cpu(*arguments: Any) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.cpu.rbm.gibbs import Settings, gibbs

    *tensors, steps, kind, n_states = arguments
    return gibbs(*tensors, settings=Settings(steps, kind, n_states))  # type: ignore[misc]


def _plan_cpu(*arguments: Any) -> Plan:
    from mlfast.kernels.cpu.recording import Recording

    *_, steps, _, _ = arguments
    return Recording(_gibbs_cpu, *arguments) if steps <= _MOST_RECORDED_STEPS else _gibbs_cpu


def _gibbs_gpu(*arguments: Any) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.gpu.rbm.gibbs import gibbs

    return gibbs(*arguments)


def _gibbs_fake(visible: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return visible.new_empty(visible.shape), visible.new_empty(visible.shape[0], weight.shape[1])


_gibbs = KernelOp(
    "_gibbs",
    "(Tensor visible, Tensor weight, Tensor visible_bias, Tensor hidden_bias, Tensor? clamp, "
    "Tensor? beta, Tensor seed, SymInt steps, str units, SymInt n_states) -> (Tensor, Tensor)",
    cpu=_plan_cpu,
    gpu=unplanned(_gibbs_gpu),
    fake=_gibbs_fake,
)


def _check_options(visible: Tensor, clamp: Tensor | None, beta: Tensor | None) -> None:
    check_tensors(visible=visible, clamp=clamp, beta=beta, optional=("clamp", "beta"))
    if clamp is not None and (
        clamp.dtype != torch.bool or clamp.ndim == 0 or clamp.shape != visible.shape[-clamp.ndim :]
    ):
        raise ValueError(
            f"clamp must be a boolean mask of shape {tuple(visible.shape)} "
            f"or ({visible.shape[-1]},), got {clamp.dtype} of shape {tuple(clamp.shape)}"
        )
    if beta is not None:
        check_real("beta", beta)
        if beta.ndim > 0 and beta.shape != visible.shape[:-1]:
            raise ValueError(
                f"beta must be a number or have shape {tuple(visible.shape[:-1])}, "
                f"got {tuple(beta.shape)}"
            )


def _clamp_of_rows(clamp: Tensor, visible: Tensor, units: Units) -> Tensor:
    if units.kind == "potts":
        groups = units.groups(clamp)
        check_values(
            (groups == groups[..., :1]).all(),
            "clamp must cover each Potts group wholly or not at all",
        )
    return clamp.expand(visible.shape).reshape(-1, visible.shape[-1])


def _beta_of_rows(beta: Tensor, visible: Tensor, dtype: torch.dtype, units: Units) -> Tensor:
    is_allowed = beta > 0 if units.kind == "gaussian" else beta >= 0
    check_values(
        (is_allowed & beta.isfinite()).all(),
        "beta must be finite and not negative, nor 0 for Gaussian units",
    )
    return beta.detach().to(dtype).expand(visible.shape[:-1]).reshape(-1)


def _check_parameters(weight: Tensor, visible_bias: Tensor, hidden_bias: Tensor) -> None:
    """An infinite bias pins a unit, which is fine. Anything that makes a field NaN is not."""
    w, b, c = read_scalars(weight.sum(), visible_bias.max(), hidden_bias.max())
    is_defined = (abs(w) < math.inf) & (b <= math.inf) & (c <= math.inf)
    check_values(is_defined, "weight must be finite, and the biases must not be NaN")


@planned
def _run_chains(
    tensors: Sequence[Tensor],
    clamp: Tensor | None,
    beta: Tensor | None,
    generator: torch.Generator | None,
    steps: int,
    units: str,
    n_states: int | None,
) -> Plan:
    check_arguments(*tensors)
    _check_options(tensors[0], clamp, beta)
    rows, w, b, c = as_operands(*tensors)
    steps, kind = check_count("steps", steps, 1), check_units(units, n_states, w.shape[0])
    check_fits("the chains' state", rows.shape[0] * sum(w.shape), w)
    wins = not on_gpu(w) or kind.n_states <= _MOST_STATES_ON_GPU
    backend = choose_kernel(
        "gibbs", rows, w, b, c, wins=wins, gpu="triton", gpu_dtypes=(torch.float32,)
    )
    kernel = _gibbs.within_plan()

    def run(
        tensors: Sequence[Tensor], clamp: Any, beta: Any, generator: Any, *_: Any
    ) -> tuple[Tensor, Tensor]:
        visible, weight = tensors[:2]
        rows, w, b, c = as_operands(*[tensor.detach() for tensor in tensors])
        mask = None if clamp is None else _clamp_of_rows(clamp, visible, kind)
        betas = None if beta is None else _beta_of_rows(beta, visible, w.dtype, kind)
        kind.check_values("visible", rows)
        _check_parameters(w, b, c)
        arguments = rows, w, b, c, mask, betas, draw_seed(w, generator), steps, *kind
        v, h = kernel(*arguments, backend) if backend else _reference(*arguments)
        if visible.ndim != 2:
            v, h = v.view(visible.shape), h.view(*visible.shape[:-1], w.shape[1])
        return as_dtype(v, weight.dtype), as_dtype(h, weight.dtype)

    return run


@public_op(
    "(Tensor visible, Tensor weight, Tensor visible_bias, Tensor hidden_bias, int steps=1, *, "
    'str units="bernoulli", int? n_states=None, Tensor? clamp=None, Tensor? beta=None, '
    "Generator? generator=None) -> (Tensor, Tensor)"
)
def gibbs(
    visible: Tensor,
    weight: Tensor,
    visible_bias: Tensor,
    hidden_bias: Tensor,
    steps: int = 1,
    *,
    units: str = "bernoulli",
    n_states: int | None = None,
    clamp: Tensor | None = None,
    beta: Tensor | float | None = None,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Run Gibbs chains in the RBM with binary hidden units and energy `-v·b - h·c - vᵀWh`.

    A step samples the hidden units given the visible ones, then the reverse. The result depends on
    the generator's state, and not on the number of threads. It carries no gradient.

    Parameters
    ----------
    visible : Tensor of shape (..., n_visible)
        Where each chain starts: values that the units can take or have as their means, of any
        real or boolean dtype.
    weight : Tensor of shape (n_visible, n_hidden)
    visible_bias : Tensor of shape (n_visible,)
    hidden_bias : Tensor of shape (n_hidden,)
    steps : int
    units : {"bernoulli", "gaussian", "potts"}
        The visible units. Gaussian ones have variance 1, and `½‖v - b‖²` in place of `-v·b`. Potts
        ones are one-hot in consecutive groups of `n_states`.
    n_states : int, optional
    clamp : bool Tensor of shape (..., n_visible) or (n_visible,), optional
        The visible units that keep their starting values. A Potts group is clamped as a whole.
    beta : float or Tensor of shape (...), optional
        Each chain's inverse temperature, which multiplies the energy.
    generator : torch.Generator, optional
        By default the one that `torch.manual_seed` seeds.

    Returns
    -------
    visible : Tensor of shape (..., n_visible)
    hidden : Tensor of shape (..., n_hidden)
        The last samples, in the dtype of `weight`.

    Examples
    --------
    >>> v, h = gibbs(torch.zeros(5, 6), torch.randn(6, 4), torch.zeros(6), torch.zeros(4), steps=10)
    >>> v.shape, h.shape
    (torch.Size([5, 6]), torch.Size([5, 4]))
    """
    if isinstance(beta, (int, float)):  # or each value would get a plan of its own
        check_tensors(weight=weight)
        beta = weight.new_full((), beta, dtype=working_dtype(weight))
    tensors = visible, weight, visible_bias, hidden_bias
    return _run_chains(tensors, clamp, beta, generator, steps, units, n_states)
