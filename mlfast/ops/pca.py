"""`pca`: batched principal components.

A problem is solved through its covariance or Gram matrix. If that leaves a variance too few digits,
it is solved again: in float64, and then by an SVD.
"""

import torch
from torch import Tensor

from mlfast.kernels.gpu import eigh as gpu_kernels
from mlfast.ops.checks import check_count, check_fits, is_readable
from mlfast.ops.covariance import Observations, check_observations, moments
from mlfast.ops.dispatch.backends import choose_kernel, on_gpu
from mlfast.ops.dispatch.internals import is_transformed
from mlfast.ops.dispatch.registry import KernelOp, needs_gradient, public_op, unplanned
from mlfast.ops.eigh import eigh, leading_signs
from mlfast.ops.pca_svd import by_svd, largest_pairs, moving_pairs, orthonormal_rows
from mlfast.ops.precision import full_precision, result_dtype, working_dtype
from mlfast.ops.resolution import ACCURACY, is_resolved, squares_error

_Results = tuple[Tensor, Tensor, Tensor]  # components, variances and mean

_RETRIED_VALUES = 1 << 20  # converted to float64 at a time, so that they stay in cache
_CENTRED_COLUMNS, _CENTRED_VALUES = 256, 1 << 17  # the least at a time, in place of a whole copy


def _leading_pairs_cpu(matrices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.cpu.eigh.leading import leading_pairs

    values, rows = leading_pairs(matrices, k)
    return values, rows * leading_signs(rows)


def _leading_pairs_fake(matrices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    batch, n, _ = matrices.shape
    return matrices.new_empty(batch, k), matrices.new_empty(batch, k, n)


def _gram_cpu(x: Tensor, centres: Tensor) -> Tensor:
    from mlfast.kernels.cpu.covariance.gram import gram

    return gram(x, centres)


_leading_pairs = KernelOp(
    "_leading_pairs",
    "(Tensor matrices, SymInt k) -> (Tensor, Tensor)",
    cpu=unplanned(_leading_pairs_cpu),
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
    # One matrix takes one thread here, and once out of cache is limited by memory.
    is_affordable = n <= 1024 or (n <= 3072 and torch.get_num_threads() <= 4)
    return n >= 80 and 8 * k <= n and is_affordable


def leading_pairs(matrices: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest eigenvalues of symmetric matrices, descending, and their vectors in rows."""
    *batch, n, _ = matrices.shape
    # A gradient involves every pair.
    if (
        _few_pairs_win(matrices, k)
        and not needs_gradient(matrices)
        and choose_kernel("pca", matrices)
    ):
        values, rows = _leading_pairs(matrices.reshape(-1, n, n), k, "numba")
        return values.view(*batch, k), rows.view(*batch, k, n)
    return largest_pairs(*eigh(matrices), k)


def _one_kernel_obstacle(data: Observations) -> str | None:
    n, d = data.x.shape[-2:]
    if n > gpu_kernels.MOST_OBSERVATIONS or d > gpu_kernels.MOST_FEATURES:
        return "the problems are too large for one kernel"
    return "a gradient needs every pair" if needs_gradient(data.x, data.shares) else None


def _in_one_kernel(data: Observations, k: int) -> _Results:
    *batch, n, d = data.x.shape
    components, variances, mean = _small_pca(
        data.x.reshape(-1, n, d),
        None if data.shares is None else data.shares.reshape(-1, n),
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


def _gram_without_a_copy(x: Tensor) -> tuple[Tensor, Tensor]:
    *batch, n, d = x.shape
    mean = x.mean(-2)
    gram = _gram(x.reshape(-1, n, d), mean.reshape(-1, d), "numba").view(*batch, n, n)
    # The mean's rounding error shifts all rows alike, so centring again removes it.
    row_means = gram.mean(-1, keepdim=True)
    return mean, gram.sub_(row_means + (row_means - row_means.mean(-2, keepdim=True)).mT)


def through_gram_matrix(data: Observations, k: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`pca`, and the total variance, from the n x n inner products of the rows."""
    data = data._replace(x=data.x.to(working_dtype(data.x)))
    x, shares, _ = data
    check_fits("the Gram matrix", 2 * x.numel() // x.shape[-1] * x.shape[-2], x)
    is_plain = shares is None and not needs_gradient(x)
    with full_precision(x):
        if is_plain and choose_kernel("pca", x, wins=x.numel() >= 1 << 18):
            (mean, gram), rows = _gram_without_a_copy(x), None
        else:
            mean, rows = data.weighted_rows()
            gram = rows @ rows.mT
        gram = gram / data.divisors()[..., None, None]
        variances, mixtures = leading_pairs(gram, k)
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
    """Some of the problems along the one batch axis, in float64."""
    x, shares, correction = data
    if len(indices) < len(x):
        x, shares = x.index_select(0, indices), None if shares is None else shares[indices]
    return Observations(x, shares, correction).double()


def _checked(data: Observations, k: int, dtype: torch.dtype) -> _Results:
    """Solve through the squares, and again where that was not enough for data of `dtype`."""
    results = _through_squares(data, k)
    variances = results[1].detach().reshape(-1, k)
    suspects = _is_suspect(data, variances).nonzero()[:, 0]
    if len(suspects) == 0:
        return results
    n, d = data.x.shape[-2:]
    shares = None if data.shares is None else data.shares.reshape(-1, n)
    data = Observations(data.x.reshape(-1, n, d), shares, data.correction)
    is_single = variances.dtype == torch.float32
    if not is_single:
        suspects = suspects[_needs_svd(_problems(data, suspects), variances[suspects], dtype)]
    if len(suspects) == 0:
        return results
    results = _copies(results, variances.dtype)
    # Each piece's backward pass would fill a gradient of the whole batch.
    size = len(suspects) if needs_gradient(data.x, shares) else max(_RETRIED_VALUES // (n * d), 1)
    for some in suspects.split(size):
        problems = _problems(data, some)
        solved = _checked(problems, k, dtype) if is_single else by_svd(problems, k)
        for result, better in zip(results, solved, strict=True):
            result.view(-1, *better.shape[1:]).index_copy_(0, some, better.to(result.dtype))
    return results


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


def _solve_at_run_time(x: Tensor, shares: Tensor | None, k: int) -> _Results:
    return _copies(_solve(Observations(x, shares, 1), k), working_dtype(x))


def _solve_fake(x: Tensor, shares: Tensor | None, k: int) -> _Results:
    (*batch, _, d), like = x.shape, x.new_empty(0, dtype=working_dtype(x))
    return like.new_empty(*batch, k, d), like.new_empty(*batch, k), like.new_empty(*batch, d)


_pca = KernelOp(
    "_pca",
    "(Tensor x, Tensor? shares, SymInt k) -> (Tensor, Tensor, Tensor)",
    cpu=unplanned(_solve_at_run_time),
    gpu=unplanned(_solve_at_run_time),
    fake=_solve_fake,
)


def _in_a_graph(data: Observations, k: int) -> _Results:
    """A graph cannot branch on values, so it calls an op that does, and adds the derivatives."""
    x, shares, _ = data
    if not needs_gradient(x, shares):
        return _pca(x, shares, k)
    n, d = x.shape[-2:]
    if d > n:  # each row mixes all columns, and float32 would not separate them again
        x, shares, _ = data = data.double()
    right, values, _ = _pca(x.detach(), None if shares is None else shares.detach(), min(n, d))
    mean, rows = data.weighted_rows()
    rows = rows / data.divisors().sqrt()[..., None, None]
    with full_precision(rows):
        left = torch.linalg.qr(rows.detach() @ right.mT).Q if d > n else None
        return *moving_pairs(rows, left, values, right, k), mean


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
    data = check_observations(x, weights, 1)
    n, d = x.shape[-2:]
    if check_count("k", k, 1) > min(n, d):
        raise ValueError(
            f"k must be at most {min(n, d)} for {n} observations of {d} features, got {k}"
        )
    components, variances, mean = _solve(data, k)
    dtype = result_dtype(x)
    return components.to(dtype), variances.clamp(min=0).to(dtype), mean.to(dtype).contiguous()
