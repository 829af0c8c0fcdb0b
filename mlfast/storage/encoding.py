"""Python values as a JSON tree and a set of tensors.

None, booleans, numbers and strings stand for themselves. Any other value is a list: a tag, and the
parts that `Decoder._<tag>` takes.
"""

import base64
from collections import Counter, OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlfast.storage import objects

_PLAIN = (type(None), bool, int, float, str)
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, Counter)}


class Encoder:
    """Builds a tree, and collects its tensors."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._storages = set[int]()

    def encode(self, value: Any, place: str) -> Any:
        """Return the tree of `value`. `place` names it in errors."""
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind in _COLLECTIONS.values():
            return ["collection", kind.__name__, [self.encode(item, place) for item in value]]
        if kind in _MAPPINGS.values():
            return ["mapping", kind.__name__, self._pairs(value, place)]
        if kind is OrderedDict:  # a state_dict keeps its modules' versions in an attribute
            return ["ordered", self._pairs(value, place), self._pairs(vars(value), place)]
        if kind is bytes:
            return ["bytes", base64.b64encode(value).decode()]
        if kind in (Tensor, nn.Parameter) and value.layout == torch.strided:
            return ["tensor", *self._add_tensor(value)]
        if kind is torch.dtype:
            return ["torch_dtype", str(value).removeprefix("torch.")]
        if kind in (np.ndarray, np.memmap) and value.dtype.names is None:
            return self._array(value, place)
        if isinstance(value, np.generic):
            return ["scalar", self.encode(np.asarray(value), place)]
        if isinstance(value, np.dtype):
            return ["numpy_dtype", value.str]
        if kind is np.random.RandomState:
            return ["random_state", self.encode(value.get_state(), place)]
        name, state = objects.take_apart(value, place)
        return ["object", name, self.encode(state, place)]

    def _pairs(self, mapping: dict[Any, Any], place: str) -> list[Any]:
        return [
            [self.encode(key, place), self.encode(value, f"{place}.{key}")]
            for key, value in mapping.items()
        ]

    def _add_tensor(self, tensor: Tensor) -> tuple[str, list[int]]:
        """Return its name, and the order of its axes in memory."""
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        dense = tensor.detach().cpu().resolve_conj().resolve_neg().permute(order).contiguous()
        address = dense.untyped_storage().data_ptr()
        if address in self._storages:  # safetensors refuses shared memory
            dense = dense.clone()
        self._storages.add(address)
        name = str(len(self.tensors))
        self.tensors[name] = dense
        return name, order

    def _array(self, array: np.ndarray, place: str) -> list[Any]:
        if array.dtype.hasobject:
            return ["objects", array.shape, self.encode(array.ravel().tolist(), place)]
        order: Any = "F" if np.isfortran(array) else "C"
        content = torch.from_numpy(array.flatten(order).view(np.uint8))
        return ["array", array.dtype.str, array.shape, order, self._add_tensor(content)[0]]


class Decoder:
    """Rebuilds values. They share no memory with the file, which may then be overwritten."""

    def __init__(self, tensors: dict[str, Tensor], device: torch.device) -> None:
        self.tensors, self.device = tensors, device

    def decode(self, tree: Any) -> Any:
        """Return the value that `tree` stands for."""
        if type(tree) in _PLAIN:
            return tree
        tag, *parts = tree
        if not tag.isidentifier() or tag.startswith("_"):
            raise ValueError(f"{tag!r} is no kind of value")
        return getattr(self, f"_{tag}")(*parts)

    def _collection(self, kind: str, items: list[Any]) -> Any:
        return _COLLECTIONS[kind](map(self.decode, items))

    def _mapping(self, kind: str, pairs: list[Any]) -> Any:
        return _MAPPINGS[kind]({self.decode(key): self.decode(value) for key, value in pairs})

    def _ordered(self, pairs: list[Any], attributes: list[Any]) -> OrderedDict[Any, Any]:
        mapping = OrderedDict(self._mapping("dict", pairs))
        vars(mapping).update(self._mapping("dict", attributes))
        return mapping

    def _bytes(self, text: str) -> bytes:
        return base64.b64decode(text)

    def _tensor(self, name: str, order: list[int]) -> Tensor:
        return self.tensors[name].to(self.device, copy=True).permute(np.argsort(order).tolist())

    def _torch_dtype(self, name: str) -> torch.dtype:
        dtype = vars(torch)[name]
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{name!r} is no dtype")
        return dtype

    def _array(self, dtype: str, shape: list[int], order: Any, name: str) -> np.ndarray:
        content = self.tensors[name].numpy().copy()
        return content.view(dtype).reshape(shape, order=order)  # `view` refuses object dtypes

    def _objects(self, shape: list[int], items: Any) -> np.ndarray:
        return np.fromiter(self.decode(items), object).reshape(shape)

    def _scalar(self, array: Any) -> Any:
        return self.decode(array)[()]

    def _numpy_dtype(self, name: str) -> np.dtype:
        return np.dtype(name)

    def _random_state(self, state: Any) -> np.random.RandomState:
        random = np.random.RandomState()
        random.set_state(self.decode(state))
        return random

    def _object(self, name: str, state: Any) -> Any:
        return objects.put_together(name, self.decode(state))
