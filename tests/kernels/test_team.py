import pytest
import torch

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.team import claim, join, task_of
from mlfast.kernels.cpu.threads import launch_team
from tests.backends import thread_count


@jit
def _add_rows(member, team, table, widths):
    """Each task of a phase adds all of the phase before to its own cell."""
    join(team, member)
    for phase in range(1, len(table)):
        while claim(team, widths[phase]):
            for earlier in range(table.shape[1]):
                table[phase, task_of(team)] += table[phase - 1, earlier] % 1009 + 1


@pytest.mark.parametrize(("members", "threads"), [(1, 1), (2, 2), (7, 1), (7, 2), (16, 16)])
def test_each_task_runs_once_and_after_all_of_the_phase_before(members, threads):
    widths, table = torch.randint(12, (500,)), torch.zeros(500, 11, dtype=torch.int64)
    with thread_count(threads):
        launch_team(_add_rows, members, table, widths)
    totals = (table[:-1] % 1009 + 1).sum(1, keepdim=True)
    assert table[1:].equal(totals * (torch.arange(11) < widths[1:, None]))
