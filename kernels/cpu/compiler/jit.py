"""The `jit` decorator: Python functions as LLVM IR, to be linked into kernels.

`numba.njit` optimises and assembles a function again inside each of its callers. Here functions
stay as IR, and a kernel is optimised once, as a whole, which compiles several times faster.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from numba.core import cgutils, compiler, types
from numba.core.codegen import CodeLibrary
from numba.core.registry import cpu_target
from numba.extending import models, register_model

from mlfast.kernels.cpu.compiler.primitive import Lowering, define, pick_integer, primitive
from mlfast.kernels.cpu.compiler.unroll import unroll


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


def _integer_choice(symbol: str) -> Callable[..., Any]:
    @primitive
    def choose(*kinds: types.Integer) -> Lowering:
        def emit(context: Any, builder: Any, *values: Any) -> Any:
            a, b = (
                context.cast(builder, *pair, types.intp) for pair in zip(values, kinds, strict=True)
            )
            return pick_integer(builder, symbol, a, b)

        assert all(isinstance(kind, types.Integer) for kind in kinds)
        return types.intp, emit

    return choose


# In kernels these take two integers. Numba's own compile a function for each pair of literals.
_BUILTINS = {"min": _integer_choice("<"), "max": _integer_choice(">")}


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
        unroll(function, _BUILTINS),
        arguments,
        return_type=None,
        flags=flags,
        locals={},
        library=IrLibrary(function.__qualname__),
    )


@dataclass(frozen=True)
class Constant:
    """A kernel argument that is part of the signature: each value compiles a kernel of its own."""

    value: Hashable


class ConstantType(types.Dummy):
    """The type of one `Constant`."""

    def __init__(self, value: Hashable) -> None:
        self.value = value
        super().__init__(f"Constant({value})")


register_model(ConstantType)(models.OpaqueModel)


def _call(function: Callable[..., Any], attribute: str, *arguments: types.Type) -> Lowering:
    # One copy serves all values of a literal argument: LLVM folds it when it inlines.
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


def jit[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call `function`, inlined, and let `launch` run it as a kernel.

    Arguments are positional. See `unroll` for the loops that are written out at compile time.
    """
    define(function, functools.partial(_call, function, "alwaysinline"))
    return function


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit`, but never inlined: for large functions with several callers."""
    define(function, functools.partial(_call, function, "noinline"))
    return function


def overloaded(choose: Callable[..., Callable[..., Any]]) -> Callable[..., Any]:
    """Return `f`, which calls the `jit` function that `choose` gives for its arguments' types."""
    return primitive(lambda *arguments: _call(choose(*arguments), "alwaysinline", *arguments))


def specialized(make: Callable[[Any], Callable[..., Any]]) -> Callable[..., Any]:
    """Return `f`, where `f(constant, ...)` calls the `jit` function `make(constant.value)`."""
    make = functools.cache(make)

    @primitive
    def call(constant: ConstantType, *arguments: types.Type) -> Lowering:
        result, emit = _call(make(constant.value), "alwaysinline", *arguments)
        return result, lambda context, builder, _, *values: emit(context, builder, *values)

    return call
