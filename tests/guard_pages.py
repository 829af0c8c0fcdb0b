"""Runs kernels on copies of their tensors that touch an inaccessible page.

A stray read or write then kills the process, where it would otherwise go unseen.
"""

import contextlib
import copy
import ctypes
import mmap
from unittest import mock

import torch

from mlfast.kernels.cpu.program import ABSOLUTE, Program
from mlfast.kernels.sizes import round_up


def _span(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def _merged(ranges):
    """Tensors that overlap must still do so after the move."""
    blocks = []
    for start, end in sorted(ranges):
        if blocks and start < blocks[-1][1]:
            blocks[-1][1] = max(blocks[-1][1], end)
        elif end > start:
            blocks.append([start, end])
    return blocks


@contextlib.contextmanager
def _guarded_copy(start, end, at_end):
    """Yields how far the bytes have moved."""
    size = round_up(end - start, mmap.PAGESIZE)
    with mmap.mmap(-1, size + 2 * mmap.PAGESIZE) as memory:
        first = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + mmap.PAGESIZE
        for page in (first - mmap.PAGESIZE, first + size):
            assert ctypes.pythonapi.mprotect(ctypes.c_void_p(page), mmap.PAGESIZE, 0) == 0
        place = first + (size - (end - start) if at_end else 0)
        ctypes.memmove(place, start, end - start)
        yield place - start
        ctypes.memmove(start, place, end - start)


@contextlib.contextmanager
def guard_pages(at_end):
    """Each tensor's last byte is just before such a page, or its first byte just after one."""
    run = Program.run

    def run_job(job, bases):
        addresses = [bases[job.words[slot]] + job.words[slot + 1] for slot in job.slots]
        ranges = [(a, a + _span(t)) for a, t in zip(addresses, job.tensors, strict=True)]
        with contextlib.ExitStack() as stack:
            moves = [
                (range(*block), stack.enter_context(_guarded_copy(*block, at_end)))
                for block in _merged(ranges)
            ]
            moved = copy.copy(job)
            moved.words = job.words[:]
            moved.place([(ABSOLUTE, a + sum(m for b, m in moves if a in b)) for a in addresses])
            run(Program([moved]))

    def run_guarded(program, addresses=()):
        arena = torch.full((program.arena_bytes,), 255, dtype=torch.uint8)  # NaN, as floats
        for job in program.jobs:
            run_job(job, [0, arena.data_ptr(), *addresses])

    with mock.patch.object(Program, "run", run_guarded):
        yield
