"""`gibbs`: block Gibbs sampling in a restricted Boltzmann machine."""

import torch
from torch import Tensor

from mlfast.kernels.gibbs_noise import COUNTERS_PER_DRAW, DRAW, NOISE_BITS, NOISE_LEVELS
from mlfast.kernels.philox import WORD, philox
from mlfast.ops.backends import runs_kernel
from mlfast.ops.checks import check_count, check_values
from mlfast.ops.precision import full_precision
from mlfast.ops.rbm_arguments import check_arguments, check_bernoulli_values
from mlfast.ops.registry import kernel_op, public_op


def _sample(fields: Tensor, seed: Tensor, half_step: int) -> Tensor:
    """Sample units with the random bits that `mlfast.kernels.gibbs_noise` assigns to them."""
    chains, units = fields.shape
    draws = (units + DRAW - 1) // DRAW
    lane = torch.arange(draws * COUNTERS_PER_DRAW, device=fields.device).view(draws, -1)
    chain = torch.arange(chains, device=fields.device)[:, None, None]
    when = torch.full_like(chain, half_step)
    words = philox((lane, chain, when & WORD, when >> 32), (seed[0], seed[1]))
    pairs = [torch.stack(pair, dim=3) for pair in (words[:2], words[2:])]
    level = (torch.cat(pairs, dim=2).flatten(1)[:, :units] >> (32 - NOISE_BITS)).to(fields.dtype)
    return ((level + 0.5) * torch.exp(-fields) < (NOISE_LEVELS - level) - 0.5).to(fields.dtype)


def _reference(
    visible: Tensor,
    weight: Tensor,
    visible_bias: Tensor,
    hidden_bias: Tensor,
    steps: int,
    seed: Tensor,
) -> tuple[Tensor, Tensor]:
    with full_precision(weight):
        for step in range(steps):
            hidden = _sample(torch.addmm(hidden_bias, visible, weight), seed, 2 * step)
            visible = _sample(torch.addmm(visible_bias, hidden, weight.T), seed, 2 * step + 1)
    return visible, hidden


def _gibbs_cpu(
    visible: Tensor,
    weight: Tensor,
    visible_bias: Tensor,
    hidden_bias: Tensor,
    steps: int,
    seed: Tensor,
) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.cpu.rbm.gibbs import gibbs

    return gibbs(visible, weight, visible_bias, hidden_bias, steps, seed)


def _gibbs_fake(visible: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return visible.new_empty(visible.shape), visible.new_empty(visible.shape[0], weight.shape[1])


_gibbs = kernel_op(
    "_gibbs",
    "(Tensor visible, Tensor weight, Tensor visible_bias, Tensor hidden_bias, SymInt steps, "
    "Tensor seed) -> (Tensor, Tensor)",
    cpu=_gibbs_cpu,
    fake=_gibbs_fake,
)


@public_op(
    "(Tensor visible, Tensor weight, Tensor visible_bias, Tensor hidden_bias, int steps=1, *, "
    "Generator? generator=None) -> (Tensor, Tensor)"
)
def gibbs(
    visible: Tensor,
    weight: Tensor,
    visible_bias: Tensor,
    hidden_bias: Tensor,
    steps: int = 1,
    *,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Run Gibbs chains in the RBM with binary units and energy `-v·b - h·c - vᵀWh`.

    A step samples the hidden units given the visible ones, then the reverse. The result depends on
    the generator's state, and not on the number of threads. It carries no gradient.

    Parameters
    ----------
    visible : Tensor of shape (..., n_visible)
        Where each chain starts: values in [0, 1], of any real or boolean dtype.
    weight : Tensor of shape (n_visible, n_hidden)
    visible_bias : Tensor of shape (n_visible,)
    hidden_bias : Tensor of shape (n_hidden,)
    steps : int
    generator : torch.Generator, optional
        By default the one that `torch.manual_seed` seeds.

    Returns
    -------
    visible : Tensor of shape (..., n_visible)
    hidden : Tensor of shape (..., n_hidden)
        The last samples, as 0 and 1 in the dtype of `weight`.

    Examples
    --------
    >>> v, h = gibbs(torch.zeros(5, 6), torch.randn(6, 4), torch.zeros(6), torch.zeros(4), steps=10)
    >>> v.shape, h.shape
    (torch.Size([5, 6]), torch.Size([5, 4]))
    """
    rows, w, b, c = (
        t.detach() for t in check_arguments(visible, weight, visible_bias, hidden_bias)
    )
    steps = check_count("steps", steps, 1)
    check_bernoulli_values("visible", rows)
    # An infinite bias pins a unit, which is fine. Anything that makes a field NaN is not.
    is_defined = w.sum().isfinite() & ~(b.amax().isnan() | c.amax().isnan())
    check_values(is_defined, "weight must be finite, and the biases must not be NaN")

    sampler = _gibbs if runs_kernel("gibbs", rows, w, b, c) else _reference
    if generator is None:
        seed = torch.randint(WORD + 1, (2,), device=w.device)
    else:
        seed = torch.randint(WORD + 1, (2,), generator=generator, device=generator.device).to(
            w.device
        )
    v, h = sampler(rows, w, b, c, steps, seed)
    return v.view(visible.shape).to(weight.dtype), h.view(*visible.shape[:-1], w.shape[1]).to(
        weight.dtype
    )
