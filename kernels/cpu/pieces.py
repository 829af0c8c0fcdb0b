"""Runs whole recordings as the tasks of one job, each on one thread and in its scratch memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.cpu.compiler.entry import ARGUMENTS, BASES, FAILED, FRAME_WORDS, SCRATCH
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.epilogue import absent
from mlfast.kernels.cpu.job import Job, Scratch
from mlfast.kernels.cpu.program import ABSOLUTE, ARENA, FIRST_TENSOR, Program, call_entry, zero
from mlfast.kernels.cpu.view import View, address, local

MOST_OPERANDS = 6
_BASES = FIRST_TENSOR + MOST_OPERANDS


class Piece(NamedTuple):
    """A recorded program, and the part of each operand that it is run on."""

    program: Program
    offsets: Sequence[int]  # in bytes


@jit
def _run_piece(
    task: int, pieces: View, steps: View, operands: tuple[View, ...], arena: View, scratch: View
) -> None:
    """pieces: the first step, the end step and the offsets. steps: as `job_of` lists them."""
    bases, frame = local(pieces, _BASES), local(pieces, FRAME_WORDS)
    bases[ABSOLUTE], bases[ARENA] = 0, address(arena)
    for index in unrolled(MOST_OPERANDS):
        bases[FIRST_TENSOR + index] = address(operands[index]) + pieces[task, 2 + index]
    frame[BASES], frame[FAILED] = address(bases), 0
    for index in range(pieces[task, 0], pieces[task, 1]):
        step = steps[index]
        frame[ARGUMENTS], frame[SCRATCH] = step[1], address(scratch) + step[3]
        zero(frame[SCRATCH], step[4])
        call_entry(step[0], 0, step[2], frame)
    assert frame[FAILED] == 0


def job_of(pieces: Sequence[Piece], operands: Sequence[Tensor]) -> Job:
    """The programs were recorded on parts of `operands`, which have one dtype and rank."""
    jobs, ranges = list[Job](), dict[Program, tuple[int, int]]()
    for program in dict.fromkeys(piece.program for piece in pieces):
        ranges[program] = len(jobs), len(jobs) + len(program.jobs)
        jobs += program.jobs
    steps = [
        (job.entry, job.words.buffer_info()[0], job.tasks, job.unzeroed_bytes, job.zeroed_bytes)
        for job in jobs
    ]
    missing = MOST_OPERANDS - len(operands)
    table = [(*ranges[program], *offsets, *[0] * missing) for program, offsets in pieces]
    sizes = (
        max(program.arena_bytes for program in ranges),
        max(job.unzeroed_bytes + job.zeroed_bytes for job in jobs),
    )
    arguments = (
        *(torch.tensor(rows, device="cpu") for rows in (table, steps)),
        (*operands, *[absent(operands[0].dtype, operands[0].ndim)] * missing),
        *(Scratch(torch.uint8, (nbytes,), is_zeroed=False) for nbytes in sizes),
    )
    cost = max(sum(job.tasks * job.cost for job in program.jobs) for program in ranges)
    whole = Job(_run_piece, arguments, len(pieces), cost)
    whole.parts = jobs
    return whole
