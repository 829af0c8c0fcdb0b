"""Takes over the guards that torch's compiler puts on a frozen model's own structure.

There are some twenty for each layer, and after a network has emptied the cache they take a fifth of
a small model's time. Most only read a module's dictionaries, and so hold while none of those changes.
"""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from mlfast.ops.dispatch.internals import dict_version, named_layers

_SOURCE = re.compile(r"module((?:\._modules\['[^']+'\])*)(?:\.(\w+)(?:\['(\w+)'\])?)?")
_OF_DICTIONARIES = {"TYPE_MATCH", "DICT_KEYS_MATCH", "EMPTY_NN_MODULE_HOOKS_DICT"}
_OF_MODULES = {"TYPE_MATCH", "NOT_PRESENT_IN_GENERIC_DICT"}


def _is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return value is None or type(value) in (bool, int, float, str)


class Watch:
    """The dictionaries and classes that the guards which were taken over depend on."""

    def __init__(self, module: nn.Module) -> None:
        self._root = module
        self._modules, self._dictionaries = dict[int, nn.Module](), dict[int, dict[str, Any]]()
        self._seen = self._look()

    def _look(self) -> tuple[list[int], list[type]]:
        versions = list(map(dict_version, tuple(self._dictionaries.values())))
        return versions, list(map(type, tuple(self._modules.values())))

    def has_changed(self) -> bool:
        """Whether one of those guards might now fail."""
        return self._look() != self._seen

    def _take_over(self, guard: Any) -> bool:
        if not (source := _SOURCE.fullmatch(guard.name)):
            return False
        path, attribute, key = source.groups()
        modules, dictionaries = [self._root], [vars(self._root)]
        for name in re.findall("'([^']+)'", path):
            dictionaries.append(named_layers(modules[-1]))
            modules.append(dictionaries[-1][name])
            dictionaries.append(vars(modules[-1]))
        value = vars(modules[-1]).get(attribute, self)
        if attribute is None:
            is_covered = guard.guard_type in _OF_MODULES
        elif isinstance(value, dict) and attribute.startswith("_"):
            dictionaries.append(value)
            entry = value.get(key, self)  # a segment checks its tensors' layouts for itself
            is_covered = (
                guard.guard_type in _OF_DICTIONARIES
                if key is None
                else entry is None or isinstance(entry, Tensor)
            )
        else:
            is_covered = key is None and _is_immutable(value)
        if is_covered:
            self._modules |= {id(module): module for module in modules}
            self._dictionaries |= {id(entries): entries for entries in dictionaries}
        return is_covered

    def keeps(self, guards: Sequence[Any]) -> list[bool]:
        """The compiler's `guard_filter_fn`: which of a new graph's guards it must check itself."""
        kept = [not self._take_over(guard) for guard in guards]
        self._seen = self._look()
        return kept
