"""`pca`: batched principal components."""

import torch
from torch import Tensor

from mlfast.kernels.gpu import eigh as gpu_kernels
from mlfast.ops.backends import on_gpu, runs_kernel
from mlfast.ops.checks import check_count, check_fits, is_readable
from mlfast.ops.covariance import Observations, check_observations, moments
from mlfast.ops.eigh import eigh, leading_signs
from mlfast.ops.precision import full_precision, result_dtype, working_dtype
from mlfast.ops.registry import kernel_op, needs_gradient, public_op

_FLOAT32_RANGE = 1e-3  # a variance this far below the first keeps about four digits
_COLUMN_BLOCK = 256  # centred at a time, in place of a copy of the whole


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


_leading_pairs = kernel_op(
    "_leading_pairs",
    "(Tensor matrices, SymInt k) -> (Tensor, Tensor)",
    cpu=_leading_pairs_cpu,
    fake=_leading_pairs_fake,
)
_gram = kernel_op(
    "_gram",
    "(Tensor x, Tensor centres) -> Tensor",
    cpu=_gram_cpu,
    fake=lambda x, _: x.new_empty(x.shape[0], x.shape[1], x.shape[1]),
)
_small_pca = kernel_op(
    "_small_pca",
    "(Tensor x, Tensor? shares, Tensor origins, Tensor divisors, SymInt k)"
    " -> (Tensor, Tensor, Tensor)",
    gpu=gpu_kernels.pca,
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
        and runs_kernel("pca", matrices)
    ):
        values, rows = _leading_pairs(matrices.reshape(-1, n, n), k)
        return values.view(*batch, k), rows.view(*batch, k, n)
    values, vectors = eigh(matrices)
    return values[..., -k:].flip(-1), vectors.mT[..., -k:, :].flip(-2)


def _one_kernel_obstacle(data: Observations) -> str | None:
    n, d = data.x.shape[-2:]
    if n > gpu_kernels.MOST_OBSERVATIONS or d > gpu_kernels.MOST_FEATURES:
        return "the problems are too large for one kernel"
    return "a gradient needs every pair" if needs_gradient(data.x, data.shares) else None


def _in_one_kernel(data: Observations, k: int) -> tuple[Tensor, Tensor, Tensor]:
    *batch, n, d = data.x.shape
    components, variances, mean = _small_pca(
        data.x.reshape(-1, n, d),
        None if data.shares is None else data.shares.reshape(-1, n),
        data.origin().reshape(-1, d),
        data.divisors().reshape(-1),
        k,
    )
    return components.view(*batch, k, d), variances.view(*batch, k), mean.view(*batch, d)


def _through_covariance(data: Observations, k: int) -> tuple[Tensor, Tensor, Tensor]:
    if on_gpu(data.x) and runs_kernel(
        "pca", data.x, data.shares, obstacle=_one_kernel_obstacle(data), gpu="cuda"
    ):
        return _in_one_kernel(data, k)
    offset, matrix = moments(data)
    variances, components = leading_pairs(matrix.to(working_dtype(data.x)), k)
    return components, variances, data.origin() + offset


def _gram_without_a_copy(x: Tensor) -> tuple[Tensor, Tensor]:
    *batch, n, d = x.shape
    mean = x.mean(-2)
    gram = _gram(x.reshape(-1, n, d), mean.reshape(-1, d)).view(*batch, n, n)
    # The mean's rounding error shifts all rows alike, so centring again removes it.
    row_means = gram.mean(-1, keepdim=True)
    return mean, gram.sub_(row_means + (row_means - row_means.mean(-2, keepdim=True)).mT)


def through_gram_matrix(data: Observations, k: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`pca`, and the total variance, from the n x n inner products of the rows.

    Each of those mixes all columns, so a large one drowns the small. If float32 has left too few
    digits for the k-th variance, or that cannot be known, the results are float64.
    """
    x, shares, correction = data
    check_fits("the Gram matrix", 2 * x.numel() // x.shape[-1] * x.shape[-2], x)
    if working_dtype(x) == torch.float32 and is_readable(x.detach()):
        results = _solve_gram_matrix(data._replace(x=x.float()), k)
        if not (results[1][..., -1] < _FLOAT32_RANGE * results[1][..., 0]).any():
            return results
    return _solve_gram_matrix(
        Observations(x.double(), None if shares is None else shares.double(), correction), k
    )


def _solve_gram_matrix(data: Observations, k: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, shares, _ = data
    is_plain = shares is None and not needs_gradient(x)
    with full_precision(x):
        if is_plain and runs_kernel("pca", x, wins=x.numel() >= 1 << 18):
            (mean, gram), rows = _gram_without_a_copy(x), None
        else:
            offset, rows = data.centred()
            if shares is not None:
                # The inner `where` keeps the root's infinite slope at 0 out of the gradient.
                rows = (
                    rows
                    * torch.where(shares != 0, torch.where(shares != 0, shares, 1).sqrt(), 0)[
                        ..., None
                    ]
                )
            mean, gram = data.origin() + offset, rows @ rows.mT
        gram = gram / data.divisors()[..., None, None]
        variances, mixtures = leading_pairs(gram, k)
        if rows is None:
            blocks = zip(x.split(_COLUMN_BLOCK, -1), mean.split(_COLUMN_BLOCK, -1), strict=True)
            directions = torch.cat(
                [mixtures @ (block - centre[..., None, :]) for block, centre in blocks], -1
            )
        else:
            directions = mixtures @ rows
        # Unlike dividing by the norms, QR gives orthonormal components also beyond the data's rank.
        components = torch.linalg.qr(directions.mT).Q.mT
    return (
        (components * leading_signs(components)).contiguous(),
        variances,
        mean,
        gram.diagonal(0, -2, -1).sum(-1),
    )


@public_op("(Tensor x, int k, *, Tensor? weights=None) -> (Tensor, Tensor, Tensor)")
def pca(x: Tensor, k: int, *, weights: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the first k principal components of each matrix in a batch, exactly.

    The d x d covariance is solved, or the n x n Gram matrix if that is smaller. Where it
    pays and no gradient is needed, only k eigenpairs are computed.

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
    components, variances, mean = (
        _through_covariance(data, k) if d <= n else through_gram_matrix(data, k)[:3]
    )
    dtype = result_dtype(x)
    return components.to(dtype), variances.clamp(min=0).to(dtype), mean.to(dtype).contiguous()
