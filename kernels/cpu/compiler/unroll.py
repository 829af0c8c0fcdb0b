"""Unrolling at compile time, of `for i in unrolled(N):` and of `tuple(... for i in range(N))`.

Numba cannot build a tuple in a loop, and only a tuple keeps a tile of vectors in registers. LLVM's
own unroller is off, because it also unrolls short loops of unknown length, which slows them.
"""

import ast
import copy
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

unrolled = range  # its arguments must be constants; the loop may not `break` or `continue`
each = tuple  # likewise, over the members of a constant tuple


class _Substitute(ast.NodeTransformer):
    def __init__(self, name: str, value: int) -> None:
        self.name, self.value = name, value

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.copy_location(ast.Constant(self.value), node) if node.id == self.name else node


class _Unroll(ast.NodeTransformer):
    def __init__(self, constants: dict[str, Any]) -> None:
        self.constants = constants

    def _copies(self, template: ast.AST, name: str, values: ast.expr) -> list[Any]:
        return [
            self.visit(_Substitute(name, value).visit(copy.deepcopy(template)))
            for value in eval(ast.unparse(values), self.constants)
        ]

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(
                ast.Name("tuple"),
                [ast.GeneratorExp(element, [ast.comprehension(ast.Name(name), values, [])])],
            ):
                return ast.copy_location(
                    ast.Tuple(self._copies(element, name, values), ast.Load()), node
                )
        return self.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST | list[ast.stmt]:
        match node:
            case ast.For(ast.Name(name), ast.Call(ast.Name("unrolled" | "each")) as values, body):
                blocks = self._copies(ast.Module(body, []), name, values)
                return [statement for block in blocks for statement in block.body]
        return self.generic_visit(node)


def unroll(function: Callable[..., Any], builtins: dict[str, Any]) -> Callable[..., Any]:
    """Return a copy of `function` with those loops written out, and these built-ins replaced."""
    lines, first_line = inspect.getsourcelines(function)
    tree: Any = ast.parse(textwrap.dedent("".join(lines)))
    tree.body[0].decorator_list = []
    ast.increment_lineno(tree, first_line - 1)
    constants = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    scope = builtins | constants
    exec(compile(_Unroll(constants).visit(tree), inspect.getfile(function), "exec"), scope)
    return scope[function.__name__]
