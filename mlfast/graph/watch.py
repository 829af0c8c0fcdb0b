"""Takes over the guards that torch's compiler puts on a frozen model's own structure.

There are some twenty for each layer, and after a network has emptied the cache they take a fifth of
a small model's time. Most only read a module's dictionaries, and so hold while none of those
changes.
"""

import re
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from mlfast.graph.sentinel import ObjectSentinel
from mlfast.ops.dispatch.internals import named_layers

# How a guard names a submodule, one of its attributes or an entry of that, and a part of its class.
_CHILDREN = r"((?:\._modules\['[^']+'\])*)"
_PATH = f"module{_CHILDREN}"
_OF_MODULE = re.compile(rf"{_PATH}(?:\.(\w+)(?:\['(\w+)'\])?)?")
_OF_CLASS = re.compile(rf"type\({_PATH}\)(.*)")
_OF_WEIGHT = re.compile(rf"L\['module'\]{_CHILDREN}\.(_parameters|_buffers)\['(\w+)'\]")
_BARE_MODULE = nn.Module()


def _is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return value is None or type(value) in (bool, int, float, str)


class Watch:
    """The dictionaries and classes that the guards which were taken over depend on."""

    def __init__(self, module: nn.Module) -> None:
        self._root = module
        self._modules, self._dictionaries = dict[int, nn.Module](), dict[int, dict[str, Any]]()
        self._sentinel = ObjectSentinel([], [])

    def has_changed(self, module: nn.Module) -> bool:
        """Whether one of those guards might now fail for this module, which may be a copy."""
        return module is not self._root or self._sentinel.has_changed()

    def _watch(self, dictionary: dict[str, Any]) -> dict[str, Any]:
        return self._dictionaries.setdefault(id(dictionary), dictionary)

    def _follow(self, path: str) -> nn.Module | None:
        """Find a submodule, which may have been set to None, and watch the way to it."""
        module = self._root
        for name in re.findall("'([^']+)'", path):
            self._watch(vars(module))
            if (module := self._watch(named_layers(module))[name]) is None:
                return None
        self._watch(vars(module))
        return self._modules.setdefault(id(module), module)

    def _covers(self, kind: str, path: str, attribute: str | None, key: str | None) -> bool:
        if (module := self._follow(path)) is None:
            return False
        if attribute is None:
            return kind in ("TYPE_MATCH", "NOT_PRESENT_IN_GENERIC_DICT")
        value = vars(module).get(attribute, self)
        if not (isinstance(value, dict) and attribute in vars(_BARE_MODULE)):
            return key is None and _is_immutable(value)
        if key is not None:  # a segment checks its tensors' layouts for itself
            return isinstance(self._watch(value).get(key, self), (Tensor, type(None)))
        if kind == "TYPE_MATCH" or attribute.endswith("with_kwargs"):  # those only qualify hooks
            return not value or kind == "TYPE_MATCH"
        if isinstance(value, OrderedDict) and len(value) > 1:  # `move_to_end` writes no entry
            return False
        self._watch(value)
        return kind in ("DICT_KEYS_MATCH", "EMPTY_NN_MODULE_HOOKS_DICT")

    def weight_at(self, source: str) -> Tensor | None:
        """The parameter or buffer that the compiler names so, if any. It is watched from now on."""
        found = _OF_WEIGHT.fullmatch(source)
        if found is None or (module := self._follow(found[1])) is None:
            return None
        tensors = vars(module)[found[2]]
        return self._watch(tensors)[found[3]] if isinstance(tensors, dict) else None

    def keeps(self, guards: Sequence[Any]) -> list[bool]:
        """The compiler's `guard_filter_fn`: which of a new graph's guards it must check itself."""
        kept, class_parts = [], set[tuple[type, str, str]]()
        for guard in guards:
            if source := _OF_CLASS.fullmatch(guard.name):  # once for each class is enough
                part = type(self._follow(source[1])), source[2], guard.guard_type
                kept.append(part not in class_parts)
                class_parts.add(part)
            else:
                source = _OF_MODULE.fullmatch(guard.name)
                kept.append(not (source and self._covers(guard.guard_type, *source.groups())))
        self._sentinel = ObjectSentinel([*self._modules.values()], [*self._dictionaries.values()])
        return kept
