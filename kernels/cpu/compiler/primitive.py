"""Operations that kernels can call and that emit LLVM instructions directly."""

from collections.abc import Callable
from typing import Any

from numba.core import types
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AbstractTemplate, infer_global

#: The result's type, and `emit(context, builder, *values)`, which returns the result's value.
type Lowering = tuple[types.Type, Callable[..., Any]]
type Rule = Callable[..., Lowering | None]


def define(function: Callable[..., Any], rule: Rule, *patterns: tuple[Any, ...]) -> None:
    """Make `function` callable in kernels, on arguments that match one of `patterns`.

    `rule` takes the argument types and says what to emit, or returns None if it does not apply.
    Numba's `overload` would compile a function for each operator and type, which takes seconds.
    """

    def matches(arguments: tuple[types.Type, ...]) -> bool:
        return not patterns or any(
            len(arguments) == len(pattern) and all(map(isinstance, arguments, pattern))
            for pattern in patterns
        )

    class Template(AbstractTemplate):
        key = function
        prefer_literal = True

        def generic(self, arguments: tuple[types.Type, ...], keywords: dict[str, Any]) -> Any:
            lowering = rule(*arguments) if matches(arguments) and not keywords else None
            return lowering and lowering[0](*arguments)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lowering = rule(*signature.args)
        assert lowering is not None
        result = lowering[1](context, builder, *values)
        return context.get_dummy_value() if result is None else result

    infer_global(function, types.Function(Template))
    for pattern in patterns or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *pattern)(lower)


def primitive(rule: Rule) -> Callable[..., Any]:
    """Make `rule` a function of kernels: written on argument types, called on values."""
    define(rule, rule)
    return rule


def pick_integer(builder: Any, symbol: str, left: Any, right: Any) -> Any:
    """Emit the smaller of two signed integers for "<", or the larger for ">"."""
    return builder.select(builder.icmp_signed(symbol, left, right), left, right)
