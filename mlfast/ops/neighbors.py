"""`nearest_neighbors`: the exact search, which never holds all pairs."""

import math

import torch
from torch import Tensor

from mlfast.kernels.nearness import MISSING, NEARLY_PARALLEL, PARALLEL
from mlfast.ops.checks import (
    check_count,
    check_fits,
    check_real,
    check_same_dtype,
    check_tensors,
    is_readable,
)
from mlfast.ops.dispatch.backends import choose_kernel
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.dispatch.registry import KernelOp, public_op, unplanned
from mlfast.ops.eigh import may_be_differentiated
from mlfast.ops.pair_squares import named_rows, pair_squares
from mlfast.ops.precision import as_dtype, full_precision, result_dtype, working_dtype

METRICS = ("euclidean", "cosine")
_PAIRS_AT_ONCE = 1 << 24  # of each problem, in the reference
_COMPILED_QUERIES = 1024  # at once: a count that depends on n takes long to compile
_WORTH_THE_TRIP = 1 << 26  # pairs of one problem on a GPU, which the CPU's kernel then takes
_LARGEST_EXPONENT = 1000


def _power_of_two(size: Tensor) -> Tensor:
    """One near each size, by which it is exact to divide."""
    exponent = size.where(size > 0, 1).log2().floor()
    return exponent.clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT).exp2()


def _row_sizes(x: Tensor) -> Tensor:
    return x.detach().abs().amax(-1, keepdim=True).nan_to_num(0, 0)


def _within_range(
    x: Tensor, queries: Tensor | None, is_cosine: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Scale float64 so that its squares neither overflow nor vanish. Also returns the unit."""
    if x.dtype != torch.float64:
        return x, queries, None
    if is_cosine:
        scaled = None if queries is None else queries / _power_of_two(_row_sizes(queries))
        return x / _power_of_two(_row_sizes(x)), scaled, None
    # The unit is as near 1 as the rows allow, so that one huge row cannot make the others vanish.
    sizes = _row_sizes(x)
    typical, largest = sizes.median(-2, keepdim=True).values, sizes.amax(-2, keepdim=True)
    unit = _power_of_two(typical.clamp(min=1).minimum(largest))
    return x / unit, None if queries is None else queries / unit, unit


def _directions(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rows at length 1, and which are zeros."""
    squares = x.square().sum(-1, keepdim=True)
    return x / squares.where(squares != 0, 1).sqrt(), squares[..., 0] == 0


def _distances_to(
    x: Tensor, queries: Tensor, indices: Tensor, is_cosine: bool, backend: str | None
) -> Tensor:
    """From each query to the rows that it names, in a form that has derivatives."""
    is_missing, indices = indices == MISSING, indices.clamp(min=0)
    # Convert only the rows that are named, if they are fewer. A graph must serve any size.
    if not torch.compiler.is_compiling() and indices.shape[-2:].numel() < x.shape[-2]:
        x = named_rows(x, indices)
        indices = torch.arange(x.shape[-2], device=x.device).view(indices.shape[-2:])
        indices = indices.expand(is_missing.shape)
    x, queries = (part.double().nan_to_num(0, 0, 0) for part in (x, queries))
    if is_cosine:
        (x, is_zero), (queries, is_zero_query) = _directions(x), _directions(queries)
        is_zero = named_rows(is_zero[..., None], indices).view(indices.shape)
        squares = pair_squares(x, queries, indices, backend)
        distances = (squares / 2).where(~(is_zero | is_zero_query[..., None]), 1)
    else:
        squares = pair_squares(x, queries, indices, backend)
        distances = squares.where(squares > 0, 1).sqrt().where(squares > 0, 0)
    return distances.where(~is_missing, math.nan)


def _all_pairs(x: Tensor, queries: Tensor, is_cosine: bool) -> Tensor:
    """Numbers that rise with the distance, by the formulas of the kernel."""
    if not is_cosine:
        return torch.cdist(queries, x, compute_mode="donot_use_mm_for_euclid_dist")
    dots, squares = (
        queries @ x.mT,
        queries.square().sum(-1, True) * x.square().sum(-1)[..., None, :],
    )
    chords = (2 - 2 * (dots.square() / squares).sqrt().copysign(dots)).where(squares != 0, 2)
    near = _all_pairs(_directions(x)[0], _directions(queries)[0], False).square()
    return chords.where(chords >= NEARLY_PARALLEL, near.where(~(near < PARALLEL), 0))


def _select(x: Tensor, queries: Tensor | None, k: int, is_cosine: bool) -> Tensor:
    """The reference's indices."""
    x, n, parts = x.detach().double(), x.shape[-2], []
    asked = x if queries is None else queries.detach().double()
    size = _COMPILED_QUERIES if torch.compiler.is_compiling() else 1 + _PAIRS_AT_ONCE // n
    for first in range(0, max(asked.shape[-2], 1), size):
        with full_precision(x):
            keys = _all_pairs(x, asked[..., first : first + size, :], is_cosine)
        if queries is None:
            positions = torch.arange(n, device=x.device)
            keys = keys.where(positions[first : first + size, None] != positions, math.inf)
        keys, indices = keys.nan_to_num(math.inf, math.inf).sort(stable=True)
        parts.append(indices[..., :k].where(keys[..., :k] < math.inf, MISSING))
    return torch.cat(parts, -2)


def _search_on_cpu(
    x: Tensor, queries: Tensor | None, k: int, is_cosine: bool
) -> tuple[Tensor, ...]:
    from mlfast.kernels.cpu.neighbors.search import nearest

    return nearest(x, queries, k, is_cosine)


def _fake(x: Tensor, queries: Tensor | None, k: int, _: bool) -> tuple[Tensor, Tensor]:
    shape = *(x if queries is None else queries).shape[:2], k
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


_search = KernelOp(
    "_nearest_neighbors",
    "(Tensor x, Tensor? queries, SymInt k, bool is_cosine) -> (Tensor, Tensor)",
    cpu=unplanned(_search_on_cpu),
    fake=_fake,
)


def _check(x: Tensor, k: int, queries: Tensor | None, metric: str) -> None:
    check_tensors(x=x, queries=queries, optional=("queries",))
    check_real("x", x)
    if x.ndim < 2 or x.shape[-1] == 0:
        raise ValueError(f"x must have shape (..., rows, at least 1 column), got {tuple(x.shape)}")
    if queries is not None:
        if queries.ndim != x.ndim or (queries.shape[:-2], queries.shape[-1]) != (
            x.shape[:-2],
            x.shape[-1],
        ):
            raise ValueError(
                f"queries must differ from x, {tuple(x.shape)}, only in its number of rows, "
                f"got {tuple(queries.shape)}"
            )
        check_same_dtype("x", x, queries=queries)
    if metric not in METRICS:
        raise ValueError(f"metric must be one of {METRICS}, got {metric!r}")
    available, rows = (x.shape[-2] - 1, "other rows") if queries is None else (x.shape[-2], "rows")
    if check_count("k", k, 1) > available:
        raise ValueError(f"k must be at most the {max(available, 0)} {rows} of x, got {k}")


@planned
def _nearest(x: Tensor, k: int, queries: Tensor | None, metric: str) -> Plan:
    _check(x, k, queries, metric)
    is_cosine, k, working = metric == "cosine", check_count("k", k, 1), working_dtype(x)
    shape = (*(x if queries is None else queries).shape[:-1], k)
    check_fits("nearest_neighbors", math.prod(shape) * (4 + 8) // x.itemsize, x)
    backend = choose_kernel("nearest_neighbors", x, queries, dtypes=(x.dtype,))
    is_differentiated = may_be_differentiated(x) or (
        queries is not None and may_be_differentiated(queries)
    )
    if not x.is_floating_point() and x.itemsize > 2:
        working = torch.float64  # which holds them exactly

    def search(x: Tensor, queries: Tensor | None) -> tuple[Tensor | None, Tensor]:
        if backend:
            stacks = (
                None if part is None else part.detach().reshape(-1, *part.shape[-2:])
                for part in (x, queries)
            )
            distances, indices = _search(*stacks, k, is_cosine, backend)
            return distances.view(shape), indices.view(shape)
        if x.is_cuda and is_readable(x) and shape[-2] * x.shape[-2] > _WORTH_THE_TRIP:
            on_cpu = (None if part is None else part.detach().cpu() for part in (x, queries))
            found = _nearest(next(on_cpu), k, next(on_cpu), metric)
            return found[0].to(x.device), found[1].to(x.device)
        return None, _select(x, queries, k, is_cosine)

    def plan(x: Tensor, _: int, queries: Tensor | None, __: str) -> tuple[Tensor, Tensor]:
        dtype, queries = result_dtype(x), None if queries is None else as_dtype(queries, working)
        x, queries, unit = _within_range(as_dtype(x, working), queries, is_cosine)
        distances, indices = search(x, queries)
        if distances is None or is_differentiated:
            asked = x if queries is None else queries
            distances = _distances_to(x, asked, indices, is_cosine, backend)
        return as_dtype(distances if unit is None else distances * unit, dtype), indices

    return plan


@public_op(
    "(Tensor x, SymInt k, *, Tensor? queries=None, str metric='euclidean') -> (Tensor, Tensor)"
)
def nearest_neighbors(
    x: Tensor, k: int, *, queries: Tensor | None = None, metric: str = "euclidean"
) -> tuple[Tensor, Tensor]:
    """Find the `k` rows of `x` that are nearest to each query, exactly.

    Rows are ranked by squared distance in float64, and ties go to the lower index. No matrix of all
    pairs is made. A row with NaN or Inf has no neighbours and is no row's neighbour: a place that
    stays empty has the distance NaN and the index -1.

    Parameters
    ----------
    x : Tensor of shape (..., n, d)
    k : int
    queries : Tensor of shape (..., m, d), optional
        By default, each row of `x` looks among the others. With `queries=x` it also finds itself.
    metric : {"euclidean", "cosine"}
        The cosine distance is 1 - cos. It is 1 from a row of zeros to any row.

    Returns
    -------
    distances : Tensor of shape (..., m, k)
        Nearest first. They have gradients, for the neighbours that were found.
    indices : int64 Tensor of shape (..., m, k)

    Examples
    --------
    >>> nearest_neighbors(torch.tensor([[0.0], [1.0], [3.0]]), 1)[1].flatten()
    tensor([1, 0, 1])
    """
    return _nearest(x, k, queries, metric)
