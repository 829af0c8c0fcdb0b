"""Python values as a JSON tree and a set of tensors.

None, booleans, numbers and strings stand for themselves. Any other value is a list: a tag, and the
parts that `Decoder._<tag>` takes.
"""

import base64
import functools
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlfast.storage import objects

_PLAIN = (type(None), bool, int, float, str)
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, Counter)}


@functools.cache
def _can_store(dtype: torch.dtype) -> bool:
    """Each version of safetensors has a list of its own, and does not publish it."""
    from safetensors.torch import load, save

    try:
        load(save({"sample": torch.zeros(16, dtype=torch.uint8, device="cpu").view(dtype)}))
    except Exception:
        return False
    return True


def _check_storable(tensor: Tensor, place: str) -> None:
    if tensor.is_quantized or not _can_store(tensor.dtype):
        raise TypeError(f"cannot save {place}: safetensors has no {tensor.dtype}, so convert it")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"cannot save {place}: it is a sparse or nested tensor, so make it dense")
    if tensor.is_meta:
        raise TypeError(f"cannot save {place}: a tensor on the meta device has no values")


class Encoder:
    """Builds a tree, and collects its tensors. Each is named by the keys that lead to it."""

    def __init__(self, reserved_names: Iterable[str]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._uses = Counter(reserved_names)
        self._storages = set[int]()

    def encode(self, value: Any, place: str) -> Any:
        """Return the tree of `value`. `place` is the outermost type's name, and then the keys."""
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
        if kind in (Tensor, nn.Parameter):
            name = self._add_tensor(value, place)
            return ["strided", name, sorted(range(value.ndim), key=value.stride, reverse=True)]
        if kind is torch.dtype:
            return ["torch_dtype", str(value).removeprefix("torch.")]
        if kind in (np.ndarray, np.memmap):
            return self._array(value, place)
        if isinstance(value, np.generic):
            return ["scalar", self.encode(np.asarray(value), place)]
        if isinstance(value, np.dtype):
            return ["numpy_dtype", _dtype_code(value, place)]
        if kind is np.random.RandomState:
            return ["random_state", self.encode(value.get_state(), place)]
        name, state = objects.take_apart(value, place)
        if isinstance(value, nn.Module):  # its weights get the names that its state_dict has
            pairs = [[key, self.encode(part, place)] for key, part in state.items()]
            return ["object", name, ["mapping", "dict", pairs]]
        return ["object", name, self.encode(state, place)]

    def _pairs(self, mapping: dict[Any, Any], place: str) -> list[Any]:
        return [
            [self.encode(key, place), self.encode(value, f"{place}.{key}")]
            for key, value in mapping.items()
        ]

    def _add_tensor(self, tensor: Tensor, place: str) -> str:
        _check_storable(tensor, place)
        dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        address = dense.untyped_storage().data_ptr()
        if address in self._storages:  # safetensors refuses shared memory
            dense = dense.clone()
        self._storages.add(address)
        name = self._unused(place.partition(".")[2].encode(errors="replace").decode() or "value")
        self.tensors[name] = dense
        return name

    def _unused(self, name: str) -> str:
        self._uses[name] += 1
        return name if self._uses[name] == 1 else self._unused(f"{name}#{self._uses[name]}")

    def _array(self, array: np.ndarray, place: str) -> list[Any]:
        dtype = _dtype_code(array.dtype, place)
        if array.dtype.hasobject:
            return ["objects", array.shape, self.encode(array.ravel().tolist(), place)]
        order: Any = "F" if np.isfortran(array) else "C"
        content = torch.from_numpy(array.flatten(order).view(np.uint8))
        return ["array", dtype, array.shape, order, self._add_tensor(content, place)]


def _dtype_code(dtype: np.dtype, place: str) -> str:
    if dtype.kind == "V" and dtype != np.dtype(dtype.str):  # records, or another library's type
        raise TypeError(f"cannot save {place}: the format has no dtype {dtype}, so convert it")
    return dtype.str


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

    def _strided(self, name: str, order: list[int]) -> Tensor:
        """`order` is that of the axes in memory. In the file they are in their usual order."""
        stored = self.tensors[name]
        out = torch.empty_permuted(stored.shape, order, dtype=stored.dtype, device=self.device)
        return out.copy_(stored)

    def _tensor(self, name: str, order: list[int]) -> Tensor:
        """Format 1 has the axes in `order` in the file too."""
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
