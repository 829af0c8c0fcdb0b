"""`pca`: batched principal components.

A problem is solved through its covariance or Gram matrix. If that leaves a variance too few digits,
it is solved again: in float64, and then by an SVD.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlfast.kernels.gpu import eigh as gpu_kernels
from mlfast.ops.checks import check_count, check_fits, is_readable
from mlfast.ops.covariance import (
    Observations,
    as_one_batch,
    check_observations,
    moments,
    observations,
)
from mlfast.ops.dispatch.backends import choose_kernel, on_gpu
from mlfast.ops.dispatch.internals import is_transformed
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.dispatch.registry import KernelOp, needs_gradient, public_op, unplanned
from mlfast.ops.eigh import eigh, eigh_with_torch, fills_lanes, with_second_chance
from mlfast.ops.pca_small import fits_lanes, in_lanes
from mlfast.ops.pca_svd import by_svd, largest_pairs, moving_pairs, orthonormal_rows
from mlfast.ops.precision import as_dtype, full_precision, result_dtype, stand_in, working_dtype
from mlfast.ops.resolution import ACCURACY, is_resolved, squares_error
from mlfast.ops.signs import leading_signs

_Results = tuple[Tensor, Tensor, Tensor]  # components, variances and mean

_RETRIED_VALUES = 1 << 20  # converted to float64 at a time, so that they stay in cache
_CENTRED_COLUMNS, _CENTRED_VALUES = 256, 1 << 17  # the least at a time, in place of a whole copy


def _plan_leading_pairs(matrices: Tensor, k: int) -> Plan:
    from mlfast.kernels.cpu.eigh.leading import leading_pairs
    from mlfast.kernels.cpu.recording import Recording

    kernel = Recording(leading_pairs, matrices, k)
    return with_second_chance(kernel, 0, lambda a: largest_pairs(*eigh_with_torch(a), k))


def _leading_pairs_fake(matrices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    batch, n, _ = matrices.shape
    return matrices.new_empty(batch, k), matrices.new_empty(batch, k, n)


def _gram_cpu(x: Tensor, centres: Tensor) -> Tensor:
    from mlfast.kernels.cpu.covariance.gram import gram

    return gram(x, centres)


_leading_pairs = KernelOp(
    "_leading_pairs",
    "(Tensor matrices, SymInt k) -> (Tensor, Tensor)",
    cpu=_plan_leading_pairs,
    fake=_leading_pairs_fake,
)
_gram = KernelOp(
    "_gram",
    "(Tensor x, Tensor centres) -> Tensor",
    cpu=unplanned(_gram_cpu),
    fake=lambda x, _: x.new_empty(x.shape[0], x.shape[1], x.shape[1]),
)
_small_pca = KernelOp(
    "_small_pca",
    "(Tensor x, Tensor? shares, Tensor origins, Tensor divisors, SymInt k)"
    " -> (Tensor, Tensor, Tensor)",
    gpu=unplanned(gpu_kernels.pca),
    fake=lambda x, shares, origins, divisors, k: gpu_kernels.empty_pca(x, k),
)


def _few_pairs_win(matrices: Tensor, k: int) -> bool:
    n = matrices.shape[-1]
    is_for_lapack = not fills_lanes(matrices)
    # One matrix takes one thread here, and once out of cache is limited by memory.
    is_affordable = n <= 1024 or (n <= 3072 and torch.get_num_threads() <= 4)
    return is_affordable and (2 * k <= n if n <= 256 and is_for_lapack else n >= 80 and 8 * k <= n)


@planned
def leading_pairs(matrices: Tensor, k: int) -> Plan:
    """The k largest eigenvalues of symmetric matrices, descending, and their vectors in rows."""
    *batch, n, _ = matrices.shape
    # A gradient involves every pair.
    is_few = not on_gpu(matrices) and _few_pairs_win(matrices, k) and not needs_gradient(matrices)
    if not (is_few and choose_kernel("pca", matrices)):
        return lambda matrices, k: largest_pairs(*eigh(matrices), k)
    kernel = _leading_pairs.within_plan()

    def plan(matrices: Tensor, k: int) -> tuple[Tensor, Tensor]:
        values, rows = kernel(matrices.reshape(-1, n, n), k, "numba")
        return values.view(*batch, k), rows.view(*batch, k, n)

    return plan


def _one_kernel_obstacle(data: Observations) -> str | None:
    n, d = data.x.shape[-2:]
    if n > gpu_kernels.MOST_OBSERVATIONS or d > gpu_kernels.MOST_FEATURES:
        return "the problems are too large for one kernel"
    return "a gradient needs every pair" if needs_gradient(data.x, data.shares) else None


def _in_one_kernel(data: Observations, k: int) -> _Results:
    *batch, _, d = data.x.shape
    components, variances, mean = _small_pca(
        *as_one_batch(data.x, data.shares),
        data.origin().reshape(-1, d),
        data.divisors().reshape(-1),
        k,
        "cuda",
    )
    return components.view(*batch, k, d), variances.view(*batch, k), mean.view(*batch, d)


def _through_covariance(data: Observations, k: int) -> _Results:
    if on_gpu(data.x) and choose_kernel(
        "pca", data.x, data.shares, obstacle=_one_kernel_obstacle(data), gpu="cuda"
    ):
        return _in_one_kernel(data, k)
    offset, matrix = moments(data)
    variances, components = leading_pairs(matrix.to(working_dtype(data.x)), k)
    return components, variances, data.origin() + offset


def _gram_without_a_copy(x: Tensor, mean: Tensor) -> Tensor:
    *batch, n, d = x.shape
    gram = _gram(x.reshape(-1, n, d), mean.reshape(-1, d), "numba").view(*batch, n, n)
    # The mean's rounding error shifts all rows alike, so centring again removes it.
    row_means = gram.mean(-1, keepdim=True)
    return gram.sub_(row_means + (row_means - row_means.mean(-2, keepdim=True)).mT)


def through_gram_matrix(
    data: Observations,
    k: int,
    solve: Callable[..., Any] = leading_pairs,
    mean: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`pca`, and the total variance, from the n x n inner products of the rows.

    `solve` stands for `leading_pairs`. A caller that knows the mean saves a pass by giving it.
    """
    data = data._replace(x=data.x.to(working_dtype(data.x)))
    x, shares, _ = data
    check_fits("the Gram matrix", 2 * x.numel() // x.shape[-1] * x.shape[-2], x)
    is_plain = shares is None and not needs_gradient(x)
    with full_precision(x):
        if is_plain and choose_kernel("pca", x, wins=x.numel() >= 1 << 16):
            mean = x.mean(-2) if mean is None else mean
            gram, rows = _gram_without_a_copy(x, mean), None
        else:
            mean, rows = data.weighted_rows()
            gram = rows @ rows.mT
        gram = gram.div_(data.divisors()[..., None, None])
        variances, mixtures = solve(gram, k)
        if rows is None:
            width = max(_CENTRED_COLUMNS, _CENTRED_VALUES // (x.numel() // x.shape[-1]))
            blocks = zip(x.split(width, -1), mean.split(width, -1), strict=True)
            directions = torch.cat(
                [mixtures @ (block - centre[..., None, :]) for block, centre in blocks], -1
            )
        else:
            directions = mixtures @ rows
        return orthonormal_rows(directions), variances, mean, gram.diagonal(0, -2, -1).sum(-1)


def _through_squares(data: Observations, k: int) -> _Results:
    n, d = data.x.shape[-2:]
    return _through_covariance(data, k) if d <= n else through_gram_matrix(data, k)[:3]


def _in_own_basis(data: Observations, k: int) -> _Results:
    """In place of `by_svd`, which waits for the device, so that a CUDA graph cannot hold it.

    The second covariance is nearly diagonal and descends, and our eigensolver keeps its digits.
    """
    if data.x.shape[-1] > data.x.shape[-2]:
        return _through_squares(data, k)
    basis, _, mean = _through_covariance(data, data.x.shape[-1])
    rotated = data._replace(x=(data.x - data.origin().unsqueeze(-2)) @ basis.detach().mT)
    turns, variances, _ = _through_covariance(rotated, k)
    components = turns @ basis.detach()
    return components * leading_signs(components), variances, mean


def _is_suspect(data: Observations, variances: Tensor) -> Tensor:
    """Whether the squares may have cost each problem's last variance its digits."""
    last = variances[..., : data.x.shape[-2] - 1][..., -1]  # centring makes the n-th 0
    return ACCURACY * last < squares_error(variances)[..., 0]


def _needs_svd(data: Observations, variances: Tensor, dtype: torch.dtype) -> Tensor:
    """Whether one would do better, for data that came in `dtype`. This reads the data again."""
    rows = data._replace(x=data.x.detach()).weighted_rows()[1]
    columns = rows.square().sum(-2) / data.divisors()[..., None]
    return ~is_resolved(variances, squares_error(variances), rows.shape[-2], columns, dtype).all(-1)


def _problems(data: Observations, indices: Tensor) -> Observations:
    """Some of the problems counted across the batch axes, in float64."""
    x, shares = as_one_batch(data.x, data.shares)
    if len(indices) < len(x):
        x, shares = x.index_select(0, indices), None if shares is None else shares[indices]
    return Observations(x, shares, data.correction).double()


def _solved_again(
    results: _Results, data: Observations, suspects: Tensor, solve: Callable[..., _Results]
) -> _Results:
    """`results`, with those of some problems from `solve(problems, k)` in float64."""
    if len(suspects) == 0:
        return results
    (n, d), k, results = data.x.shape[-2:], results[1].shape[-1], _copies(results, results[1].dtype)
    # Each piece's backward pass would fill a gradient of the whole batch.
    is_whole = needs_gradient(data.x, data.shares)
    for some in suspects.split(len(suspects) if is_whole else max(_RETRIED_VALUES // (n * d), 1)):
        for result, better in zip(results, solve(_problems(data, some), k), strict=True):
            result.view(-1, *better.shape[1:]).index_copy_(0, some, better.to(result.dtype))
    return results


def _checked(data: Observations, k: int, dtype: torch.dtype) -> _Results:
    """Solve through the squares, and again where that was not enough for data of `dtype`."""
    results = _through_squares(data, k)
    variances = results[1].detach().reshape(-1, k)
    suspects = _is_suspect(data, variances).nonzero()[:, 0]
    if len(suspects) == 0:
        return results
    if variances.dtype == torch.float32:
        return _solved_again(results, data, suspects, lambda some, k: _checked(some, k, dtype))
    suspects = suspects[_needs_svd(_problems(data, suspects), variances[suspects], dtype)]
    return _solved_again(results, data, suspects, by_svd)


def _checked_in_lanes(data: Observations, k: int) -> _Results:
    *batch, _, d = data.x.shape
    x = as_dtype(data.x, working_dtype(data.x))
    components, variances, mean, is_lost = in_lanes(*as_one_batch(x, data.shares), k)
    if x.ndim != 3:
        components, variances = components.view(*batch, k, d), variances.view(*batch, k)
        mean = mean.view(*batch, d)
    if not is_lost.sum().item():
        return components, variances, mean
    return _solved_again((components, variances, mean), data, is_lost.nonzero()[:, 0], by_svd)


def _copies(results: _Results, dtype: torch.dtype) -> _Results:
    components, variances, mean = (
        result.to(dtype, copy=True, memory_format=torch.contiguous_format) for result in results
    )
    return components, variances, mean


def _solve(data: Observations, k: int) -> _Results:
    x = data.x.detach()
    if is_transformed():
        return by_svd(data.double(), k)
    if torch.compiler.is_compiling():
        return _in_a_graph(data, k)
    if is_readable(x):
        return _checked(data, k, working_dtype(x))
    is_captured = x.is_cuda and type(x) is Tensor
    return (_in_own_basis if is_captured else by_svd)(data.double(), k)


def _solve_in_steps(data: Observations, k: int) -> _Results:
    components, variances, mean = _solve(data, k)
    return components, variances.clamp(min=0), mean.contiguous()


def _solver(x: Tensor, weights: Tensor | None) -> Callable[[Observations, int], _Results]:
    if torch.compiler.is_compiling() or is_transformed() or on_gpu(x) or needs_gradient(weights):
        return _solve_in_steps
    fits = fits_lanes(x) and is_readable(x.detach())
    is_fused = fits and choose_kernel("pca", stand_in(x, working_dtype(x)))
    return _checked_in_lanes if is_fused else _solve_in_steps


def _plan_at_run_time(x: Tensor, shares: Tensor | None, k: int) -> Plan:
    solve = _solver(x, shares)
    return lambda x, shares, k: _copies(solve(Observations(x, shares, 1), k), working_dtype(x))


def _solve_fake(x: Tensor, shares: Tensor | None, k: int) -> _Results:
    (*batch, _, d), like = x.shape, x.new_empty(0, dtype=working_dtype(x))
    return like.new_empty(*batch, k, d), like.new_empty(*batch, k), like.new_empty(*batch, d)


_pca = KernelOp(
    "_pca",
    "(Tensor x, Tensor? shares, SymInt k) -> (Tensor, Tensor, Tensor)",
    cpu=_plan_at_run_time,
    gpu=_plan_at_run_time,
    fake=_solve_fake,
)


def _in_a_graph(data: Observations, k: int) -> _Results:
    """A graph cannot branch on values, so it calls an op that does, and adds the derivatives."""
    x, shares, _ = data
    backend = "cuda" if x.is_cuda else "numba"
    if not needs_gradient(x, shares):
        return _pca(x, shares, k, backend)
    n, d = x.shape[-2:]
    if d > n:  # each row mixes all columns, and float32 would not separate them again
        x, shares, _ = data = data.double()
    right, values, _ = _pca(
        x.detach(), None if shares is None else shares.detach(), min(n, d), backend
    )
    mean, rows = data.weighted_rows()
    rows = rows / data.divisors().sqrt()[..., None, None]
    with full_precision(rows):
        left = torch.linalg.qr(rows.detach() @ right.mT).Q if d > n else None
        return *moving_pairs(rows, left, values, right, k), mean


@planned
def _planned_pca(x: Tensor, k: int, weights: Tensor | None) -> Plan:
    check_observations(x, weights, 1)
    (n, d), count = x.shape[-2:], check_count("k", k, 1)
    if count > min(n, d):
        raise ValueError(
            f"k must be at most {min(n, d)} for {n} observations of {d} features, got {k}"
        )
    solve, dtype = _solver(x, weights), result_dtype(x)

    def plan(x: Tensor, _: Any, weights: Tensor | None) -> _Results:
        components, variances, mean = solve(observations(x, weights, 1), count)
        return as_dtype(components, dtype), as_dtype(variances, dtype), as_dtype(mean, dtype)

    return plan


@public_op("(Tensor x, int k, *, Tensor? weights=None) -> (Tensor, Tensor, Tensor)")
def pca(x: Tensor, k: int, *, weights: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the first k principal components of each matrix in a batch, exactly.

    The d x d covariance is solved, or the n x n Gram matrix if that is smaller. Where it
    pays and no gradient is needed, only k eigenpairs are computed. Each variance is right to
    1e-3 of itself wherever an SVD in the dtype of `x` would be, whatever the columns' sizes.

    Parameters
    ----------
    x : Tensor of shape (..., n, d)
    k : int
        At most min(n, d).
    weights : Tensor of shape (..., n) or (n,), optional
        As in `covariance`.

    Returns
    -------
    components : Tensor of shape (..., k, d)
        Orthonormal rows, each with its largest entry positive, as in scikit-learn.
    variances : Tensor of shape (..., k)
        Unbiased, descending.
    mean : Tensor of shape (..., d)

    Examples
    --------
    >>> components, variances, mean = pca(torch.randn(1000, 32, 3), k=2)
    >>> components.shape
    torch.Size([1000, 2, 3])
    """
    return _planned_pca(x, k, weights)
