"""Traces one call of a module with torch.fx."""

import operator
import threading
from typing import Any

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
        return (self.module if type(self.module) is nn.Conv2d else self.module.forward)(
            *args, **kwargs
        )


def trace(module: nn.Module, leaves: list[Any], structure: TreeSpec) -> fx.GraphModule:
    """Trace `module` on flattened `(args, kwargs)`. The graph takes the list of their tensors."""
    call = _Call(module, leaves, structure)
    return fx.GraphModule(call, _Tracer().trace(call))


class OperationLog(TorchFunctionMode):
    """Lists the operations that make tensors out of `inputs`, directly or not."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.derived = WeakTensorKeyDictionary()
        self.derived.update((tensor, True) for tensor in inputs)
        self.operations: list[Any] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if made and any(
            isinstance(x, Tensor) and x in self.derived for x in tree_leaves((args, kwargs))
        ):
            self.derived.update((tensor, True) for tensor in made)
            self.operations.append(getattr(function, "__name__", ""))
        return result
