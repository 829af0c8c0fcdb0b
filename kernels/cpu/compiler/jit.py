"""The `jit` decorator: Python functions as LLVM IR, to be linked into kernels.

`numba.njit` optimises and assembles a function again inside each of its callers. Here functions
stay as IR, and a kernel is optimised once, as a whole, which compiles several times faster.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from numba.core import cgutils, compiler, types
from numba.core.codegen import CodeLibrary
from numba.core.registry import cpu_target

from mlfast.kernels.cpu.compiler.primitive import Lowering, define
from mlfast.kernels.cpu.compiler.unroll import unroll_tuples

Function = TypeVar("Function", bound=Callable[..., Any])


class IrLibrary(CodeLibrary):
    """Collects what Numba emits for one function, and does nothing with it."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.module: Any = None
        self.callees: list[CodeLibrary] = []

    def add_ir_module(self, module: Any) -> None:
        self.module = module

    def add_linking_library(self, library: CodeLibrary) -> None:
        self.callees.append(library)

    def finalize(self) -> None:
        self._finalized = True

    def get_function(self, name: str) -> Any:
        return self.module.get_global(name)

    def get_llvm_str(self) -> str:
        return str(self.module)

    def get_asm_str(self) -> str:
        raise NotImplementedError("only whole kernels are assembled")


@functools.cache
def lower(function: Callable[..., Any], arguments: tuple[types.Type, ...]) -> Any:
    """Type `function` for `arguments` and emit its IR. Returns Numba's CompileResult."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt = False  # kernels allocate nothing, so they count no references
    flags.error_model = "numpy"  # division by zero gives Inf or NaN, not an exception
    return compiler.compile_extra(
        cpu_target.typing_context,
        cpu_target.target_context,
        unroll_tuples(function),
        arguments,
        return_type=None,
        flags=flags,
        locals={},
        library=IrLibrary(function.__qualname__),
    )


def _register(function: Function, attribute: str) -> Function:
    def rule(*arguments: types.Type) -> Lowering:
        # One copy serves all values of a constant argument: LLVM folds it when it inlines.
        callee = lower(function, tuple(map(types.unliteral, arguments)))
        callee.library.get_function(callee.fndesc.mangled_name).attributes.add(attribute)

        def emit(context: Any, builder: Any, *values: Any) -> Any:
            context.add_linking_libs([callee.library])
            status, result = context.call_internal_no_propagate(
                builder, callee.fndesc, callee.signature, values
            )
            with cgutils.if_unlikely(builder, status.is_error):
                context.call_conv.return_status_propagate(builder, status)
            return result

        return callee.signature.return_type, emit

    define(function, rule)
    return function


def jit(function: Function) -> Function:
    """Let kernels call `function`, inlined, and let `launch` run it as a kernel.

    `tuple(... for i in range(CONSTANT))` is unrolled at compile time. Arguments are positional.
    """
    return _register(function, "alwaysinline")


def subroutine(function: Function) -> Function:
    """Like `jit`, but never inlined: for large functions with several callers."""
    return _register(function, "noinline")
