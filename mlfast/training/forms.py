"""The forms that a model's data takes: pairs, longer tuples and dicts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mlfast.training.calling import TARGET_NAMES, Keys, Signature
from mlfast.training.columns import Columns, is_array

_PAIR = "data must be (x, y), got {}. With arrays, call fit((X, y)), not fit(X, y)"


def check_is_data(validation: Any) -> None:
    """Refuse bare targets in the place of validation data."""
    is_numbers = isinstance(validation, list) and all(
        isinstance(v, (int, float)) for v in validation
    )
    if is_array(validation) or is_numbers:
        raise ValueError(_PAIR.format("a single array for validation"))


class Examples(Columns):
    """A model's inputs, and then its targets if `has_targets`.

    Attributes
    ----------
    keys
        Of the inputs: at first those that the model was trained on, and then the first batch's.
    target_key : str or None
        Where the batches are dicts.
    are_targets_missing : bool
        Whether they are dicts without targets, for which zeros then stand.
    """

    def __init__(
        self,
        prepare: Callable[..., Sequence[Tensor]],
        signature: Signature,
        keys: Keys,
        encode: Callable[[Any], Any] | None,
    ) -> None:
        super().__init__(("x",) if encode is None else ("x", "y"), prepare)
        self.signature, self.keys, self.encode = signature, keys, encode
        self.are_targets_missing = False
        self.target_key: str | None = None
        self._is_settled = False

    def are_columns(self, data: Any) -> bool:
        if self.has_targets or isinstance(data, Mapping):
            return True
        if not (isinstance(data, tuple) and data):
            return False
        is_nested = isinstance(data[0], Mapping) or self._are_inputs(data[0])
        most = max(self._count + 1, self.signature.most if self.signature.names[1:] else 0)
        return (is_nested or is_array(data[0])) and len(data) <= most

    def are_inputs(self, collated: list[Tensor]) -> bool:
        are_numbers = all(part.ndim == 1 for part in collated) and self.signature.fewest == 1
        return not are_numbers and self._are_inputs(tuple(collated))

    def parts(self, data: Any) -> dict[str, Any]:
        x, y = self.take_apart(data)
        keys: Any = None
        if isinstance(x, Mapping):
            keys = list(x)
        elif self._are_inputs(x):
            keys = list(range(len(x)))
        if keys == []:
            raise ValueError("x must have at least one input, got none")
        if not self._is_settled:
            self.keys, self._is_settled = keys, True
        if set(keys or ()) != set(self.keys or ()):
            raise ValueError(f"all batches must have the same inputs, got {self.keys} and {keys}")
        parts = {"x": x} if self.keys is None else {f"x[{key!r}]": x[key] for key in self.keys}
        if self.encode is None:
            return parts
        if y is None:
            self.are_targets_missing, y = True, torch.zeros(len(next(iter(parts.values()))))
        return parts | {"y": self.encode(y)}

    def take_apart(self, data: Any) -> tuple[Any, Any]:
        """The inputs and the targets, as they were given."""
        if isinstance(data, Mapping):
            known = () if self.has_targets else self.keys or ()
            target = next((key for key in TARGET_NAMES if key in data and key not in known), None)
            self.target_key = target
            return {key: part for key, part in data.items() if key != target}, data.get(target)
        parts = tuple(data) if isinstance(data, (tuple, list)) else (data,)
        if not self.has_targets:
            return self._leading_inputs(parts), None
        if len(parts) == 2 and parts[1] is not None:
            return parts[0], parts[1]
        if not (2 < len(parts) <= self.signature.most + 1 and all(map(is_array, parts[:-1]))):
            raise ValueError(_PAIR.format(f"{len(parts)} part(s)"))
        return parts[:-1], parts[-1]

    @property
    def _count(self) -> int:
        return self.signature.fewest if self.keys is None else len(self.keys)

    def _leading_inputs(self, parts: tuple[Any, ...]) -> Any:
        """What follows them is taken for labels, unless it could be further inputs."""
        if not is_array(parts[0]):
            return parts[0]
        if self._count + 1 < len(parts) <= len(self.signature.names) + 1:
            raise ValueError(
                f"cannot tell which of {len(parts)} parts are inputs of {self.signature.names}: "
                "put them in a dict, or in a tuple of their own as in ((a, b), y)"
            )
        return parts[0] if self._count == 1 else parts[: self._count]

    def _are_inputs(self, x: Any) -> bool:
        """Whether `x` is several inputs, and not the rows of one."""
        if not (isinstance(x, (tuple, list)) and len(x) > 1 and all(map(is_array, x))):
            return False
        if isinstance(x, list):
            return 1 < self.signature.fewest <= len(x) <= self.signature.most
        are_unlike = len({part.shape for part in x}) > 1 == len(set(map(len, x)))
        return are_unlike or len(x) <= self.signature.most
