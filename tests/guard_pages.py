"""Runs kernels on copies of their tensors that touch an inaccessible page.

A stray read or write then kills the process, where it would otherwise go unseen.
"""

import contextlib
import ctypes
import mmap
from unittest import mock

from mlfast.kernels.cpu import threads
from mlfast.kernels.sizes import round_up


def _span(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def _plan(job, kernel, arguments, tasks, cost, tensors, plan=threads.Job.__init__):
    plan(job, kernel, arguments, tasks, cost, tensors)
    job.spans = list(map(_span, tensors))


threads.Job.__init__ = _plan  # from collection on, because jobs are kept for replay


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
        copy = first + (size - (end - start) if at_end else 0)
        ctypes.memmove(copy, start, end - start)
        yield copy - start
        ctypes.memmove(start, copy, end - start)


@contextlib.contextmanager
def guard_pages(at_end):
    """Each tensor's last byte is just before such a page, or its first byte just after one."""
    run = threads.Job.run

    def run_guarded(job, addresses):
        ranges = [(start, start + span) for start, span in zip(addresses, job.spans, strict=True)]
        with contextlib.ExitStack() as stack:
            moves = [
                (range(*block), stack.enter_context(_guarded_copy(*block, at_end)))
                for block in _merged(ranges)
            ]
            run(job, [a + sum(move for block, move in moves if a in block) for a in addresses])

    with mock.patch.object(threads.Job, "run", run_guarded):
        yield
