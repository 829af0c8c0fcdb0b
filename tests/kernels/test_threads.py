from unittest import mock

import pytest
import torch

from mlfast.kernels.cpu import program
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.program import BETWEEN_SIGNALS
from mlfast.kernels.cpu.recording import Recording, temporary
from mlfast.kernels.cpu.threads import launch
from tests.backends import thread_count


@jit
def count_runs(task, runs, ordinals, tally):
    runs[task] += 1
    tally[0] += 1
    ordinals[task] = tally[0]


@pytest.mark.parametrize("cost", [1, 10**4, 10**6])
@pytest.mark.parametrize("count", [1, 3])
def test_each_task_runs_once_with_its_own_threads_scratch(cost, count):
    runs, ordinals = torch.zeros(2, 1003, dtype=torch.int64)
    with thread_count(count):
        launch(count_runs, runs, ordinals, Scratch(torch.int64, (1,)), tasks=1000, cost=cost)
        assert torch.get_num_threads() == count
    assert runs.tolist() == [1] * 1000 + [0] * 3
    # Each thread counts 1, 2, 3, ... so no ordinal is more common than the one before it.
    frequencies = ordinals[:1000].bincount()[1:]
    assert 1 <= frequencies[0] <= count
    assert (frequencies.diff() <= 0).all()


def test_long_work_returns_to_python():
    runs, ordinals = torch.zeros(2, 8, dtype=torch.int64)
    with (
        thread_count(1),
        mock.patch.object(program, "_parallel_for", wraps=program._parallel_for) as pool,
    ):
        launch(
            count_runs, runs, ordinals, Scratch(torch.int64, (1,)), tasks=8, cost=BETWEEN_SIGNALS
        )
    assert pool.call_count == 8
    assert runs.tolist() == [1] * 8


@jit
def fail_once(task):
    if task == 5:
        raise ValueError


def test_kernel_that_fails_raises():
    with pytest.raises(RuntimeError, match="fail_once failed"):
        launch(fail_once, tasks=9, cost=1)


@jit
def add_mirror(task, source, out):
    out[task] = source[task] + source[len(source) - 1 - task] + task


def chain_of_launches(values, length):
    for _ in range(length):
        values, source = temporary(values, len(values)), values
        launch(add_mirror, source, values, tasks=len(values), cost=10**5)
    return values


@pytest.mark.parametrize("count", [1, 2, 5])
def test_recording_runs_its_launches_in_order_in_one_call_and_reuses_memory(count):
    first, second = torch.randint(9, (2, 64))
    with thread_count(count):
        recording = Recording(chain_of_launches, first, 20)
        expected = [chain_of_launches(values, 20) for values in (first, second)]
        with mock.patch.object(program, "_parallel_for", wraps=program._parallel_for) as pool:
            results = [recording(values, 20) for values in (first, second)]
    assert all(map(torch.equal, results, expected))
    assert pool.call_count == 2
    assert recording.program.arena_bytes == 2 * first.nbytes
