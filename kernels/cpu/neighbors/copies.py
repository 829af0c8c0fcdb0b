"""Finds the rows that repeat an earlier one."""

from typing import Any, NamedTuple

import numpy as np


class Copies(NamedTuple):
    """For each row of a table."""

    first: np.ndarray  # the index of the first row that equals it
    earlier: np.ndarray  # how many rows before it do


def find_copies(table: Any, fingerprints: np.ndarray) -> Copies:
    """`table` is an array or a CSR matrix. Only rows with the same fingerprint are compared."""
    positions = np.arange(len(fingerprints))
    copies = Copies(positions.copy(), np.zeros_like(positions))
    ascending = np.sort(fingerprints)  # which is ten times quicker than a stable sort
    suspects = 1 + np.flatnonzero(ascending[1:] == ascending[:-1])
    if len(suspects) == 0:
        return copies
    order = np.argsort(fingerprints, kind="stable")
    differences = (table[order[suspects]] != table[order[suspects - 1]]).sum(1)
    run_starts = positions.copy()
    run_starts[suspects[np.ravel(differences) == 0]] = 0
    run_starts = np.maximum.accumulate(run_starts)
    copies.first[order], copies.earlier[order] = order[run_starts], positions - run_starts
    return copies
