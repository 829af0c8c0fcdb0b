"""The number of components with the most evidence under probabilistic PCA.

This is the Laplace approximation of T. Minka, "Automatic choice of dimensionality for PCA" (2000).
"""

import math

import torch
from torch import Tensor


def _log_evidence(variances: Tensor, rows: int) -> Tensor:
    """For 1 to d - 1 components, up to a common constant. `variances` are positive, descending."""
    d, logs = len(variances), variances[:-1].log()
    k = torch.arange(1, d).to(variances)
    noise = variances.flip(0).cumsum(0).flip(0)[1:] / (d - k)
    parameters = d * k - k * (k + 1) / 2  # of k orthonormal vectors

    def log_gaps(larger: Tensor, smaller: Tensor) -> Tensor:
        return (larger - smaller).maximum(torch.finfo(larger.dtype).eps * larger).log()

    halves = (d - k + 1) / 2
    prior = (halves.lgamma() - halves * math.log(math.pi) - math.log(2)).cumsum(0)
    likelihood = -rows / 2 * (logs.cumsum(0) + (d - k) * noise.log())
    # The Hessian's determinant has a factor n (λᵢ - λⱼ) (1 / μⱼ - 1 / λᵢ) for each kept i and each
    # j > i, where μⱼ is λⱼ if j is kept too, and else the noise.
    gaps = log_gaps(variances[:-1, None], variances).triu(1)
    among_kept = gaps.sum(0)[:-1].cumsum(0) - (k - 1) * logs.cumsum(0)
    to_noise = (
        (log_gaps(variances[:-1], noise[:, None]) - logs - noise.log()[:, None]).tril().sum(1)
    )
    hessian = gaps.sum(1).cumsum(0) + among_kept + (d - k) * to_noise + parameters * math.log(rows)
    volume = (parameters + k) * math.log(2 * math.pi) - hessian - k * math.log(rows)
    return prior + likelihood + volume / 2


def likeliest_count(variances: Tensor, rows: int) -> int:
    """`variances` are all of them, descending, with 0 for those that are only rounding error."""
    rank = int(variances.count_nonzero())
    if rank < len(variances):  # a model without noise fits exactly, so its evidence is unbounded
        return rank
    return int(_log_evidence(variances.double(), rows).argmax()) + 1 if rank > 1 else 0
