from unittest import mock

import pytest
import torch

from mlfast.kernels.cpu import threads
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.threads import BETWEEN_SIGNALS, Scratch, launch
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
        mock.patch.object(threads, "_parallel_for", wraps=threads._parallel_for) as pool,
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
