"""Compile-time unrolling of `tuple(expression for name in range(CONSTANT))`.

Numba cannot build a tuple in a loop, and only a tuple keeps a tile of vectors in registers.
"""

import ast
import copy
import inspect
import textwrap
from collections.abc import Callable
from typing import Any


class _Substitute(ast.NodeTransformer):
    def __init__(self, name: str, value: int) -> None:
        self.name, self.value = name, value

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.copy_location(ast.Constant(self.value), node) if node.id == self.name else node


class _Unroll(ast.NodeTransformer):
    def __init__(self, constants: dict[str, Any]) -> None:
        self.constants = constants

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(
                ast.Name("tuple"),
                [ast.GeneratorExp(element, [ast.comprehension(ast.Name(name), values, [])])],
            ):
                items = [
                    self.visit(_Substitute(name, value).visit(copy.deepcopy(element)))
                    for value in eval(ast.unparse(values), self.constants)
                ]
                return ast.copy_location(ast.Tuple(items, ast.Load()), node)
        return self.generic_visit(node)


def unroll_tuples(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a copy of `function` with each tuple comprehension written out."""
    lines, first_line = inspect.getsourcelines(function)
    tree: Any = ast.parse(textwrap.dedent("".join(lines)))
    tree.body[0].decorator_list = []
    ast.increment_lineno(tree, first_line - 1)
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    exec(compile(_Unroll(scope).visit(tree), inspect.getfile(function), "exec"), scope)
    return scope[function.__name__]
