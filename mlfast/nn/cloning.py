"""Copies of a model's structure, and classes mixed in to them."""

import collections
import contextlib
import copy
import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from mlfast.kernels.precision import call_in
from mlfast.ops.dispatch.internals import BUFFERS, COMPILED_CALL, WrappedHook, compiled_original

#: Where `freeze` keeps what it has captured of a module.
CAPTURE = "_mlfast_capture"
#: Where `fuse` notes a module's precision, unless it is the default.
PRECISION = "_mlfast_precision"
_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict


class Mixin:
    """Behaviour added to an existing module, which stays an instance of its own class."""

    mixin: type
    original_class: type

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle could not find the mixed class by its name.
        return _new_mixed, (self.mixin, self.original_class), self.__getstate__()


def in_precision_of(module: object, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` as `fuse` was asked to. Under the compiler, its back end decides."""
    if torch.compiler.is_compiling() or PRECISION not in vars(module):
        return function(*arguments)
    return call_in(vars(module)[PRECISION], function, *arguments)


@functools.cache
def _mixed_class(mixin: type, original: type) -> type:
    members = {"mixin": mixin, "original_class": original, "__module__": original.__module__}
    return type(original.__name__, (mixin, original), members)


def _new_mixed(mixin: type, original: type) -> Any:
    return object.__new__(_mixed_class(mixin, original))


def original_class(module: nn.Module) -> type:
    """The module's class, without anything mixed in, and without its parametrizations."""
    if isinstance(module, Mixin):
        return module.original_class
    return type(module).__bases__[0] if is_parametrized(module) else type(module)


def _class_for(module: nn.Module, base: type) -> type:
    """`base`, with the properties that parametrizations keep in a class of the module's own."""
    kind = type(module)
    return type(kind.__name__, (base,), dict(vars(kind))) if is_parametrized(module) else base


def keeps_its_class(module: nn.Module) -> bool:
    """Whether `module` manages its own class, or only holds others, so that nothing is mixed in."""
    return isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule, *_CONTAINERS))


def mix_in(mixin: type, module: nn.Module) -> None:
    """Give `module` the methods of `mixin`, in place of any mixed in before."""
    module.__class__ = _class_for(module, _mixed_class(mixin, original_class(module)))


def _share(tensor: Tensor) -> Tensor:
    return tensor


class _Cloner:
    def __init__(self, model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
        self.convert = convert
        self.copies: dict[int, Any] = {}
        modules = []
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule):  # whose state is not in Python
                self.copies[id(module)] = module if convert is _share else copy.deepcopy(module)
            else:
                self.copies[id(module)] = object.__new__(_class_for(module, original_class(module)))
                modules.append(module)
        for module in modules:
            attributes = {
                name: self.copy(value)
                for name, value in vars(module).items()
                if name not in (COMPILED_CALL, CAPTURE, PRECISION)
            }
            if convert is _share and attributes[BUFFERS]:  # `.to()` puts new tensors in this dict
                attributes[BUFFERS] = vars(module)[BUFFERS]
            vars(self.copies[id(module)]).update(attributes)

    def copy(self, value: Any) -> Any:
        if id(value) not in self.copies:
            self.copies[id(value)] = value  # what a cycle leads back to
            self.copies[id(value)] = self._rebuild(value)
        return self.copies[id(value)]

    def _rebuild(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, Tensor):
            return self.convert(value)
        if kind in (dict, collections.OrderedDict):
            return kind((key, self.copy(item)) for key, item in value.items())
        if kind in (list, tuple, set):
            return kind(map(self.copy, value))
        if kind is types.MethodType and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if kind is WrappedHook and value.with_module:
            return WrappedHook(value.hook, self.copy(value.module()))
        if kind is functools.partial:
            return kind(self.copy(value.func), *map(self._redirect, value.args), **value.keywords)
        if kind is types.FunctionType and value.__closure__:
            return self._rebind(value)
        return value

    def _redirect(self, value: Any) -> Any:
        """The copy of a module. Anything else that a function holds is its owner's, and shared."""
        return self.copies.get(id(value), value) if isinstance(value, nn.Module) else value

    def _rebind(self, function: Any) -> Any:
        """Point a closure over `self`, such as a lambda made in `__init__`, at the copy."""
        cells = list(function.__closure__)
        for index, cell in enumerate(cells):
            with contextlib.suppress(ValueError):  # the cell is empty
                if isinstance(cell.cell_contents, nn.Module):
                    cells[index] = types.CellType(self._redirect(cell.cell_contents))
        if all(map(operator.is_, cells, function.__closure__)):
            return function
        rebound = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, tuple(cells)
        )
        rebound.__kwdefaults__ = function.__kwdefaults__
        return functools.update_wrapper(rebound, function)


def clone[Model: nn.Module](model: Model, convert: Callable[[Tensor], Tensor] = _share) -> Model:
    """Copy a model's modules and containers, passing each tensor through `convert`.

    Unlike `copy.deepcopy`, this shares other objects, so a hook still reports to its owner. The
    copies have their original classes.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        if compiled_original(module) is not None:
            raise TypeError(
                f"{name or 'model'} is compiled: call torch.compile after fuse or freeze"
            )
        if isinstance(module, LazyModuleMixin):
            raise ValueError(f"{name or 'model'} is lazy: run the model once to give it its shapes")
    return _Cloner(model, convert).copies[id(model)]
