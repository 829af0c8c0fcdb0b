"""How a model takes a batch's inputs, and where its outputs keep the logits and the loss."""

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

#: The keys of a dict of inputs, or the positions in a tuple of them. None is a lone input.
type Keys = list[str] | list[int] | None

TARGET_NAMES = ("labels", "label", "targets", "target", "y")

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_MOST_INPUTS = 8  # for `*args`: a longer tuple of arrays is taken for rows
_MOST_TRIALS = 81  # every choice of dtypes for four inputs of integers


def field(outputs: Any, name: str) -> Any:
    """An attribute or an item of a model's outputs, or None."""
    return outputs.get(name) if isinstance(outputs, Mapping) else getattr(outputs, name, None)


def logits_of(outputs: Any) -> Any:
    """The outputs' `logits` if they have them, and otherwise the outputs themselves."""
    logits = None if isinstance(outputs, Tensor) else field(outputs, "logits")
    return outputs if logits is None else logits


class Signature:
    """What a model's `forward` accepts. Of one that does not say, a single input is assumed."""

    def __init__(self, model: nn.Module) -> None:
        try:
            parameters = list(inspect.signature(model.forward).parameters.values())
        except ValueError:  # TorchScript
            parameters = [inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY)]
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        kinds = {p.kind for p in parameters}
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self.takes_any_keyword = inspect.Parameter.VAR_KEYWORD in kinds
        self.fewest = max(1, sum(p.kind in _POSITIONAL and p.default is p.empty for p in named))
        positional = sum(p.kind in _POSITIONAL for p in named)
        self.most = _MOST_INPUTS if inspect.Parameter.VAR_POSITIONAL in kinds else positional


class Call:
    """Calls a model on the columns of a batch. `learn` finds out how, by trying."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.signature = model, Signature(model)
        self.dtypes: Sequence[torch.dtype] = ()  # of the inputs
        self.target: str | None = None  # the name under which the model is given the targets
        self._keys: Any = None
        self._form = "positions"  # or "keywords", "tuple", "dict"

    def __call__(self, model: Any, x: Sequence[Tensor], y: Tensor | None = None) -> Any:
        """The outputs of `model`, which may be a wrapper around this call's own."""
        targets = {} if y is None or self.target is None else {self.target: y}
        if self._form == "positions":
            return model(*x, **targets)
        if self._form == "tuple":
            return model(tuple(x), **targets)
        named = dict(zip(self._keys, x, strict=True)) | targets
        return model(**named) if self._form == "keywords" else model(named)

    def learn(
        self,
        keys: Keys,
        target_key: str | None,
        x: Sequence[Tensor],
        y: Tensor | None,
        real: torch.dtype,
    ) -> Any:
        """Return the outputs for these rows. The targets are given only if the model needs them."""
        self._keys, errors = keys, list[Exception]()
        for form in self._forms():
            self._form = form
            spare = self.target_parameter(target_key)
            self.target = spare if spare in self.signature.required else None
            if self._form == "dict":
                self.target = target_key
            try:
                return self._with_any_dtypes(x, y, real)
            except Exception as error:  # the model may take the inputs in another form
                errors.append(error)
        if len(errors) > 1 or self._form == "dict":
            errors[0].add_note(f"The inputs are {keys}, and forward takes {self.signature.names}.")
        raise errors[0]

    def target_parameter(self, target_key: str | None) -> str | None:
        """The parameter of `forward` that is meant for targets, if no input fills it."""
        names = self.signature.names
        if self._form == "keywords":
            free = [name for name in names if name not in self._keys]
        else:
            free = names[len(self._keys or [0]) if self._form == "positions" else 1 :]
        return next((name for name in (target_key, *TARGET_NAMES) if name in free), None)

    def _forms(self) -> Iterator[str]:
        keys, signature = self._keys, self.signature
        is_dict = keys is not None and isinstance(keys[0], str)
        if is_dict and (signature.takes_any_keyword or set(keys) <= set(signature.names)):
            yield "keywords"
        if keys is None or len(keys) <= (1 if is_dict else signature.most):
            yield "positions"
        if keys is not None:
            yield "dict" if is_dict else "tuple"

    def _with_any_dtypes(self, x: Sequence[Tensor], y: Tensor | None, real: torch.dtype) -> Any:
        """Integers may be tokens or measurements, and only the model knows which."""
        choices = [
            [real] if part.is_floating_point() else dict.fromkeys((part.dtype, torch.int64, real))
            for part in x
        ]
        errors = []
        for dtypes in itertools.islice(itertools.product(*choices), _MOST_TRIALS):
            copies = [part.to(dtype, copy=True) for part, dtype in zip(x, dtypes, strict=True)]
            try:
                outputs = self(self.model, copies, y)
            except (RuntimeError, TypeError) as error:
                errors.append(error)
            else:
                self.dtypes = dtypes
                return outputs
        raise errors[-1 if len(x) == 1 else 0]
