"""Runs many dependent phases in one launch, for steps too short to return to Python between.

Each member of a team walks through all phases, in this form:

    while claim(team, tasks):
        work(task_of(team))

It starts on its own share of the tasks, whose data is still in its cache, and then takes what
others have not begun. It waits only for tasks that are running, never for a member to arrive, so a
team finishes on any number of threads. Shared memory may be used only inside a task.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.compiler.primitive import Lowering, primitive
from mlfast.kernels.cpu.target import CACHE_LINE, CPU_FEATURES
from mlfast.kernels.cpu.view import Layout, View, ViewType

COUNTER_WORDS = 2 * CACHE_LINE // 8  # apart, as cores fetch lines in pairs
OWN_WORDS = 5
_SPINS = 1 << 12  # some 0.1 ms, after which the awaited thread may be waiting for this very core
# Positions in `Team.own`.
_MEMBER, _PAST_TASKS, _SHARES_DONE, _UNREPORTED, _TASK = range(OWN_WORDS)


class Team(NamedTuple):
    """Tasks are numbered through all phases, so that no counter is ever reset."""

    finished: View  # one counter
    claimed: View  # (members, line): the number after the last task taken from each one's share
    own: View
    size: int


@primitive
def _load(_: ViewType) -> Lowering:
    def emit(_: Any, builder: Any, counter: Any) -> Any:
        return builder.load_atomic(Layout.unpack(builder, counter).data, "acquire", 8)

    return types.int64, emit


def _atomic(operation: str) -> Callable[..., Any]:
    @primitive
    def update(_: ViewType, __: types.Integer) -> Lowering:
        def emit(_: Any, builder: Any, counter: Any, value: Any) -> Any:
            address = Layout.unpack(builder, counter).data
            return builder.atomic_rmw(operation, address, value, "acq_rel")

        return types.int64, emit

    return update


_fetch_and_add, _fetch_and_raise = _atomic("add"), _atomic("max")


@primitive
def _yield_core() -> Lowering:
    def emit(_: Any, builder: Any) -> None:
        kind = ir.FunctionType(cgutils.int32_t, [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "sched_yield"), [])

    return types.none, emit


@primitive
def _pause() -> Lowering:
    """Tell the core that this is a waiting loop."""

    def emit(_: Any, builder: Any) -> None:
        is_x86 = "sse2" in CPU_FEATURES
        name = "llvm.x86.sse2.pause" if is_x86 else "llvm.aarch64.isb"
        operands = [] if is_x86 else [cgutils.int32_t(15)]  # a full barrier, which takes as long
        kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)

    return types.none, emit


@jit
def join(team: Team, member: int) -> None:
    """Start at the first phase. One thread may be several members, one after the other."""
    team.own[_MEMBER], team.own[_PAST_TASKS] = member, 0
    team.own[_SHARES_DONE], team.own[_UNREPORTED] = 0, 0


@jit
def share_of(count: int, part: int, parts: int) -> tuple[int, int]:
    """The start and the end of one of `parts` even parts of `range(count)`."""
    return count * part // parts, count * (part + 1) // parts


@subroutine
def claim(team: Team, tasks: int) -> bool:
    """Take one of this phase's `tasks`. If none is left, wait for all to end, and return False."""
    own, past = team.own, team.own[_PAST_TASKS]
    while own[_SHARES_DONE] < team.size:
        member = (own[_MEMBER] + own[_SHARES_DONE]) % team.size
        start, end = share_of(tasks, member, team.size)
        number = max(_load(team.claimed[member]), past + start)
        if number >= past + end:
            own[_SHARES_DONE] += 1
        elif _fetch_and_raise(team.claimed[member], number + 1) <= number:
            own[_TASK], own[_UNREPORTED] = number - past, own[_UNREPORTED] + 1
            return True

    if own[_UNREPORTED] > 0:
        _fetch_and_add(team.finished, own[_UNREPORTED])
    spins = 0
    while _load(team.finished) < past + tasks:
        spins += 1
        _pause()
        if spins > _SPINS:
            _yield_core()
    own[_PAST_TASKS], own[_SHARES_DONE], own[_UNREPORTED] = past + tasks, 0, 0
    return False


@jit
def task_of(team: Team) -> int:
    """The task that this member has just claimed."""
    return team.own[_TASK]
