"""mlfast's own objects, as a public class name and a state. A file can name no other class.

A module's state is the constructor arguments in its `config`, and its weights. Any other object's
state is what `__getstate__` returns, so the names in it are part of the file format.
"""

import importlib
from typing import Any

import torch
from torch import nn

# Names stay valid when code moves. Each package is imported only if a file needs it.
PACKAGES = ("mlfast.estimators", "mlfast.models", "mlfast.nn", "mlfast.preprocessing")


def _public_class(name: str) -> type | None:
    package, _, member = name.rpartition(".")
    if package not in PACKAGES:
        return None
    module = importlib.import_module(package)
    kind = getattr(module, member) if member in module.__all__ else None
    return kind if isinstance(kind, type) else None


def _public_name(kind: type) -> str | None:
    if not kind.__module__.startswith("mlfast."):
        return None
    name = ".".join([*kind.__module__.split(".")[:2], kind.__name__])
    return name if _public_class(name) is kind else None


def take_apart(value: Any, place: str) -> tuple[str, Any]:
    """Return the name of the class of `value`, and its state."""
    name = _public_name(type(value))
    if isinstance(value, nn.Module):
        if name is None or not hasattr(value, "config") or not _matches_config(value):
            raise TypeError(
                f"cannot save {place}: only code can rebuild this {type(value).__name__}, which "
                "is not one of mlfast's models as it was constructed. Save its state_dict()"
            )
        if all(tensor.is_meta for tensor in value.state_dict().values()):  # an architecture alone
            return name, {"config": value.config}
        return name, {
            "config": value.config,
            "weights": value.state_dict(),
            "frozen": [key for key, p in value.named_parameters() if not p.requires_grad],
            "evaluating": [key for key, module in value.named_modules() if not module.training],
        }
    if name is None:
        kind = type(value)
        raise TypeError(f"cannot save {place}: it holds a {kind.__module__}.{kind.__qualname__}")
    return name, value.__getstate__()


def put_together(name: str, state: Any) -> Any:
    """The inverse of `take_apart`."""
    kind: Any = _public_class(name)
    if kind is None:
        raise ValueError(f"{name!r} is not a class that mlfast saves")
    if issubclass(kind, nn.Module):
        module = _without_weights(kind, state["config"])
        return _restore_module(module, state) if "weights" in state else module
    value = kind.__new__(kind)
    getattr(value, "__setstate__", vars(value).update)(state or {})
    return value


def _without_weights(kind: type, config: Any) -> nn.Module:
    with torch.device("meta"):  # takes no memory and no random numbers
        return kind(**config)


def _structure(module: nn.Module) -> Any:
    shapes = {key: tensor.shape for key, tensor in module.state_dict().items()}
    is_patched = any("forward" in vars(member) for member in module.modules())
    return repr(module), shapes, is_patched, len(list(module.parameters()))


def _matches_config(module: nn.Module) -> bool:
    return _structure(_without_weights(type(module), module.config)) == _structure(module)


def _restore_module(module: nn.Module, state: dict[str, Any]) -> nn.Module:
    try:
        module.load_state_dict(state["weights"], assign=True)
    except RuntimeError as error:
        raise ValueError(error) from error
    for key, parameter in module.named_parameters():
        parameter.requires_grad_(key not in state["frozen"])
    for key, member in module.named_modules():
        member.training = key not in state["evaluating"]
    return module
