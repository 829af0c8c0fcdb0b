"""A kernel's C entry point, `void(int64 first_worker, int64 end_worker, int64 *job)`.

A job is an array of 64-bit words: a header, then the kernel's arguments, flattened. An integer
takes one word. A view takes its address, 1 if that is relative to the worker's scratch memory
and 0 if not, its shape and its strides.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.compiler_lock import global_compiler_lock

from mlfast.kernels.cpu.compiler import machine_code
from mlfast.kernels.cpu.compiler.cache import cached
from mlfast.kernels.cpu.compiler.jit import ConstantType, lower
from mlfast.kernels.cpu.view import Layout, ViewType
from mlfast.kernels.garbage import garbage_collection_paused

_WORD = ir.IntType(64)


class Header:  # not an enum, whose members are slow to look up
    """The first words of a job."""

    NEXT_TASK = 0  # workers take tasks from this counter, so a slow core holds nobody up
    END_TASK = 1
    GRAIN = 2  # how many tasks a worker takes at a time
    FAILED = 3
    SCRATCH = 4  # the address of the first worker's scratch memory
    SCRATCH_BYTES = 5  # per worker
    SIZE = 6


def _unpack(
    context: Any, builder: Any, kind: types.Type, words: Iterator[Any], scratch: Any
) -> Any:
    if isinstance(kind, types.BaseTuple):
        members = [_unpack(context, builder, member, words, scratch) for member in kind]
        return context.make_tuple(builder, kind, members)
    if isinstance(kind, ViewType):
        address = builder.add(next(words), builder.mul(next(words), scratch))
        data = builder.inttoptr(address, context.get_data_type(kind.scalar).as_pointer())
        shape = list(itertools.islice(words, kind.ndim))
        strides = list(itertools.islice(words, kind.ndim))
        return Layout(data, shape, strides).pack(context, builder, kind)
    return context.get_dummy_value() if isinstance(kind, ConstantType) else next(words)


def _entry_module(kernel: Any) -> ir.Module:
    context, arguments = kernel.target_context, kernel.signature.args[1:]
    module = context.create_module(machine_code.ENTRY)
    signature = ir.FunctionType(ir.VoidType(), [_WORD, _WORD, _WORD.as_pointer()])
    entry = ir.Function(module, signature, machine_code.ENTRY)
    worker, _, job = entry.args
    builder = ir.IRBuilder(entry.append_basic_block())

    def slot(index: int) -> Any:
        return builder.gep(job, [_WORD(index)])

    words = (builder.load(slot(index)) for index in itertools.count(Header.SIZE))
    end_task, grain = builder.load(slot(Header.END_TASK)), builder.load(slot(Header.GRAIN))
    scratch_bytes = builder.load(slot(Header.SCRATCH_BYTES))
    scratch = builder.add(builder.load(slot(Header.SCRATCH)), builder.mul(worker, scratch_bytes))
    cgutils.memset(builder, builder.inttoptr(scratch, cgutils.voidptr_t), scratch_bytes, 0)
    values = [_unpack(context, builder, kind, words, scratch) for kind in arguments]
    take_tasks = entry.append_basic_block()
    builder.branch(take_tasks)

    builder.position_at_end(take_tasks)
    first = builder.atomic_rmw("add", slot(Header.NEXT_TASK), grain, "monotonic")
    with cgutils.for_range(builder, builder.add(first, grain), first) as task:
        with builder.if_then(builder.icmp_signed(">=", task.index, end_task)):
            builder.ret_void()
        status, _ = context.call_internal_no_propagate(
            builder, kernel.fndesc, kernel.signature, [task.index, *values]
        )
        with cgutils.if_unlikely(builder, status.is_error):
            builder.store(_WORD(1), slot(Header.FAILED))
    builder.branch(take_tasks)
    return module


def _with_callees(library: Any) -> dict[Any, None]:
    """`library` and all that it calls, each once and in a fixed order."""
    found = {library: None}
    for callee in getattr(library, "callees", ()):  # Numba's own libraries come already linked
        found |= _with_callees(callee)
    return found


@global_compiler_lock
def compile_kernel(function: Callable[..., None], arguments: tuple[types.Type, ...]) -> int:
    """Return the address of an entry point that runs `function(task, *arguments)` for each task."""

    @garbage_collection_paused()  # collections would take a tenth of the time
    def build() -> bytes:
        kernel = lower(function, (types.int64, *arguments))
        sources = [library.get_llvm_str() for library in _with_callees(kernel.library)]
        return machine_code.assemble([str(_entry_module(kernel)), *sources])

    return machine_code.load(cached(function, str(arguments), build))
