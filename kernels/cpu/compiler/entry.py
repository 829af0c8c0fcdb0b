"""A kernel's C entry point, `void(int64 first_task, int64 end_task, int64 *frame)`.

The frame points to the kernel's arguments, flattened into 64-bit words. A number takes one word. A
view takes the index of a base address, its offset from that, its shape and its strides. So the
words never change, and only the table of bases differs from one run to the next.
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
from mlfast.kernels.forking import preparing
from mlfast.kernels.garbage import garbage_collection_paused

_WORD = ir.IntType(64)

FRAME_WORDS = 4
ARGUMENTS, BASES, SCRATCH, FAILED = range(FRAME_WORDS)  # three addresses and a flag
IN_SCRATCH = -1  # in place of a base's index: the view is in this thread's scratch memory


def _unpack(
    context: Any, builder: Any, kind: types.Type, words: Iterator[Any], base: Callable[[Any], Any]
) -> Any:
    if isinstance(kind, types.BaseTuple):
        members = [_unpack(context, builder, member, words, base) for member in kind]
        return context.make_tuple(builder, kind, members)
    if isinstance(kind, ViewType):
        address = builder.add(base(next(words)), next(words))
        data = builder.inttoptr(address, context.get_data_type(kind.scalar).as_pointer())
        shape = list(itertools.islice(words, kind.ndim))
        strides = list(itertools.islice(words, kind.ndim))
        return Layout(data, shape, strides).pack(context, builder, kind)
    if isinstance(kind, ConstantType):
        return context.get_dummy_value()
    return builder.bitcast(next(words), context.get_value_type(kind))


def _entry_module(kernel: Any) -> ir.Module:
    context, kinds = kernel.target_context, kernel.signature.args[1:]
    module = context.create_module(machine_code.ENTRY)
    signature = ir.FunctionType(ir.VoidType(), [_WORD, _WORD, _WORD.as_pointer()])
    entry = ir.Function(module, signature, machine_code.ENTRY)
    first, end, frame = entry.args
    builder = ir.IRBuilder(entry.append_basic_block())

    def slot(index: int) -> Any:
        return builder.gep(frame, [_WORD(index)])

    def table(index: int) -> Any:
        return builder.inttoptr(builder.load(slot(index)), _WORD.as_pointer())

    def base(index: Any) -> Any:
        is_scratch = builder.icmp_signed("==", index, _WORD(IN_SCRATCH))
        return builder.load(builder.select(is_scratch, slot(SCRATCH), builder.gep(bases, [index])))

    arguments, bases = table(ARGUMENTS), table(BASES)
    words = (builder.load(builder.gep(arguments, [_WORD(index)])) for index in itertools.count())
    values = [_unpack(context, builder, kind, words, base) for kind in kinds]
    with cgutils.for_range(builder, end, first) as task:
        status, _ = context.call_internal_no_propagate(
            builder, kernel.fndesc, kernel.signature, [task.index, *values]
        )
        with cgutils.if_unlikely(builder, status.is_error):
            builder.store(_WORD(1), slot(FAILED))
    builder.ret_void()
    return module


def _with_callees(library: Any) -> dict[Any, None]:
    """`library` and all that it calls, each once and in a fixed order."""
    found = {library: None}
    for callee in getattr(library, "callees", ()):  # Numba's own libraries come already linked
        found |= _with_callees(callee)
    return found


def compile_kernel(function: Callable[..., None], arguments: tuple[types.Type, ...]) -> int:
    """Return the address of an entry point that runs `function(task, *arguments)` for each task."""

    @garbage_collection_paused()  # collections would take a tenth of the time
    def build() -> bytes:
        kernel = lower(function, (types.int64, *arguments))
        sources = [library.get_llvm_str() for library in _with_callees(kernel.library)]
        return machine_code.assemble([str(_entry_module(kernel)), *sources])

    with preparing, global_compiler_lock:
        return machine_code.load(cached(function, str(arguments), build))
