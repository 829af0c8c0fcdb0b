"""The machine's float32 arithmetic peak, measured with the vectors that the kernels use."""

import timeit

import torch

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.target import lane_count
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import vectors

_CHAINS = 12  # independent, to hide the latency of a fused multiply-add
_ROUNDS = 10_000_000


@jit
def _multiply_add(task, registers):
    row = vectors(registers)[task]
    chains, a, b = tuple(row[i] for i in range(_CHAINS)), row[0], row[1]
    for _ in range(_ROUNDS):
        chains = tuple(chains[i] * a + b for i in range(_CHAINS))
    for i in range(_CHAINS):
        row[i] = chains[i]


def peak_flops():
    registers = torch.empty(torch.get_num_threads(), _CHAINS * lane_count(torch.float32))

    def burn():
        launch(_multiply_add, registers.uniform_(0.1, 0.9), tasks=len(registers), cost=_ROUNDS)

    return 2 * registers.numel() * _ROUNDS / min(timeit.repeat(burn, number=1, repeat=9))
