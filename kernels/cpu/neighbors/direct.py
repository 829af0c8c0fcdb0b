"""Measures each distance by itself. For a query or two, that is quicker than packing the rows."""

import math

import torch

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.memory import ceil_div, round_up
from mlfast.kernels.cpu.neighbors.ranking import (
    STRETCH,
    Entries,
    Found,
    entries_scratch,
    report,
    select,
)
from mlfast.kernels.cpu.neighbors.rows import Rows, factor_of, squared_distance
from mlfast.kernels.cpu.recording import temporary
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View
from mlfast.kernels.nearness import MISSING

_ROWS_PER_TASK = 256


@jit
def _measure_pairs(task: int, queries: Rows, rows: Rows, n: int, squares: View) -> None:
    """Also finds the rows' factors, so that each comes from memory once."""
    problem, part = divmod(task, ceil_div(n, _ROWS_PER_TASK))
    m = len(queries.ids) * n // len(rows.ids)
    for index in range(part * _ROWS_PER_TASK, min((part + 1) * _ROWS_PER_TASK, n)):
        row = problem * n + index
        rows.factors[row] = factor_of(rows, row)
        for query in range(problem * m, (problem + 1) * m):
            squares[query, index] = squared_distance(queries, query, rows, row)


@jit
def _select_pairs(
    query: int, squares: View, n: int, is_cosine: bool, found: Found, own: Entries, spare: Entries
) -> None:
    for index in range(n, squares.shape[1]):
        squares[query, index] = math.inf
    count = select(squares[query], found.indices.shape[1], own, spare)
    report(own, count, is_cosine, found, query, MISSING)


def search_directly(queries: Rows, rows: Rows, problems: int, found: Found) -> None:
    """Both tables hold the rows of all problems in turn. `rows` need not have been measured."""
    (count, k), n, d = found.indices.shape, len(rows.ids) // problems, rows.values.shape[1]
    squares = temporary(rows.factors, count, round_up(n, STRETCH), dtype=torch.float64)
    tasks, cost = problems * ceil_div(n, _ROWS_PER_TASK), min(n, _ROWS_PER_TASK) * (40 + 2 * d)
    launch(_measure_pairs, queries, rows, n, squares, tasks=tasks, cost=cost)
    arguments = squares, n, rows.is_cosine, found, entries_scratch(k), entries_scratch(k)
    launch(_select_pairs, *arguments, tasks=count, cost=n + 200 * k)
