"""Traces one call of a module with torch.fx."""

import operator
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import TreeSpec, tree_leaves, tree_unflatten
from torch.utils.weak import WeakTensorKeyDictionary

from mlfast.nn.layers import ConvReLU1d, ConvReLU2d, LinearReLU


class _Proxy(fx.Proxy):
    """Records `+=` and its kind as in-place operations. fx's own turns them into copies."""


def _in_place(operation: Any) -> Any:
    return lambda self, other: self.tracer.create_proxy(
        "call_function", operation, (self, other), {}
    )


for _name in ("iadd", "isub", "imul", "itruediv"):
    setattr(_Proxy, f"__{_name}__", _in_place(getattr(operator, _name)))


class _Tracer(fx.Tracer):
    """fx patches nn.Module for the whole process while it traces: let other threads through."""

    def __init__(self) -> None:
        super().__init__()
        self.thread = threading.get_ident()

    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self.thread:
            return forward(*args, **kwargs)
        return super().call_module(module, forward, args, kwargs)

    def getattr(self, name: str, value: Any, proxies: dict[str, Any]) -> Any:
        return (
            super().getattr(name, value, proxies) if threading.get_ident() == self.thread else value
        )

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        is_ours = isinstance(module, (ConvReLU1d, ConvReLU2d, LinearReLU))
        return is_ours or super().is_leaf_module(module, name)


class _Call(nn.Module):
    """A call whose tensors come as one list, and whose other arguments are constants."""

    def __init__(self, module: nn.Module, leaves: list[Any], structure: TreeSpec) -> None:
        super().__init__()
        self.module = module
        self.arguments = leaves, structure

    def forward(self, tensors: Any) -> Any:
        leaves, structure = self.arguments
        indices = iter(range(len(leaves)))
        filled = [tensors[next(indices)] if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(filled, structure)
        # A container's own hooks have fired already. A stock layer must be seen as a call.
        return (
            self.module if type(self.module) in (nn.Conv2d, ConvReLU2d) else self.module.forward
        )(*args, **kwargs)


def trace(module: nn.Module, leaves: list[Any], structure: TreeSpec) -> fx.GraphModule:
    """Trace `module` on flattened `(args, kwargs)`. The graph takes the list of their tensors."""
    call = _Call(module, leaves, structure)
    return fx.GraphModule(call, _Tracer().trace(call))


def _dense_tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.layout == torch.strided]


class OperationLog(TorchFunctionMode):
    """Lists the operations that make tensors out of `inputs`, directly or not.

    It also notices writes that a graph would not repeat faithfully: to a tensor that has an alias,
    which another layout may turn into a copy, or to a constant, which a graph makes only once.
    """

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.derived = WeakTensorKeyDictionary()
        self.derived.update((tensor, True) for tensor in inputs)
        self.aliased: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.operations: list[str] = []
        self.has_unsafe_write = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = {x: x._version for x in _dense_tensors((args, kwargs))}
        result = function(*args, **(kwargs or {}))
        if not any(tensor in self.derived for tensor in given):
            return result
        made = _dense_tensors(result)
        for tensor, version in given.items():
            storage = tensor.untyped_storage()
            if tensor._version != version:
                self.has_unsafe_write |= storage in self.aliased or tensor not in self.derived
            elif any(new.untyped_storage() is storage for new in made):
                self.aliased.add(storage)
        self.derived.update((tensor, True) for tensor in made)
        self.operations += [getattr(function, "__name__", "")] * bool(made)
        return result
