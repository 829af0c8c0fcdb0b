"""Compares each query with every row. It prepares nothing, which suits few rows or few queries."""

import math

import torch

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.neighbors.directions import (
    Packed,
    aim,
    move_origin,
    pack,
    packed_scratch,
    panels_of,
    slots_from,
)
from mlfast.kernels.cpu.neighbors.ranking import Found
from mlfast.kernels.cpu.neighbors.rows import Rows, between
from mlfast.kernels.cpu.neighbors.scan import Scanner, block_size, run_length, scan, scanner_scratch
from mlfast.kernels.cpu.neighbors.shortlist import begin, finish
from mlfast.kernels.cpu.threads import launch

_GOLDEN = (math.sqrt(5) - 1) / 2


@jit
def _first_finite(rows: Rows) -> int:
    for index in range(len(rows.ids)):
        if not math.isnan(rows.factors[index]):
            return index
    return 0


@jit
def _sweep_block(
    task: int,
    all_queries: Rows,
    all_rows: Rows,
    sizes: tuple[int, int, int],
    found: Found,
    scanner: Scanner,
    room: Packed,
) -> None:
    (m, n, stride), size = sizes, len(scanner.chosen)
    problem, block = divmod(task, ceil_div(m, size))
    first = problem * m + block * size
    queries = between(all_queries, first, min(first + size, (problem + 1) * m))
    rows = between(all_rows, problem * n, (problem + 1) * n)
    for query in range(len(queries.ids)):
        begin(scanner.lists, query)
        scanner.chosen[query] = query
    run = run_length(rows.values.shape[1])
    frame, runs = scanner.frame, ceil_div(n, run)
    move_origin(frame, queries, _first_finite(queries))
    aim(frame, queries, scanner.chosen[: len(queries.ids)])
    for turn in range(runs):
        start = turn * stride % runs * run
        packed = panels_of(room, 0, min(run, n - start))
        pack(slots_from(frame, size), between(rows, start, start + run), packed)
        scan(scanner, queries, len(queries.ids), rows, start, packed)
    for query in range(len(queries.ids)):
        finish(scanner.lists, queries, query, rows, found, first + query, block * size + query)


def _scattering_stride(runs: int) -> int:
    """In their own order, sorted rows could each be nearer than all before them."""
    return next(s for s in range(round(runs * _GOLDEN), runs + 1) if math.gcd(s, runs) == 1)


def sweep(queries: Rows, rows: Rows, problems: int, places: int, found: Found) -> None:
    """Both tables hold the rows of all problems in turn."""
    m, n, d = len(queries.ids) // problems, len(rows.ids) // problems, rows.values.shape[1]
    rows = rows._replace(ids=rows.ids % n) if problems > 1 else rows
    blocks = max(ceil_div(m, block_size(places, n * d)), torch.get_num_threads() // problems)
    size, run = ceil_div(m, blocks), run_length(d)
    launch(
        _sweep_block,
        queries,
        rows,
        (m, n, _scattering_stride(ceil_div(n, run))),
        found,
        scanner_scratch(size, places, d),
        packed_scratch(min(n, run), d),
        tasks=problems * ceil_div(m, size),
        cost=size * (n * d // 8 + 500 * places),
    )
