"""A model's state: its constructor's arguments, its weights, and the attributes set since."""

from typing import Any

import torch
from torch import nn

_NOT_ATTRIBUTES = {"config", *vars(nn.Module())}  # torch's own are weights, layers, mode and hooks


def state_of(model: Any) -> dict[str, Any] | None:
    """What `rebuild` takes, or None if the constructor would build other layers."""
    if not hasattr(model, "config"):
        return None
    fresh = _without_weights(type(model), model.config)
    changes = _changed_attributes(model, fresh) if _layout(model) == _layout(fresh) else None
    if changes is None:
        return None
    state, weights = {"config": model.config, "attributes": changes}, model.state_dict()
    if all(tensor.is_meta for tensor in weights.values()):  # an architecture alone
        return state
    return {
        "weights": weights,
        "frozen": [key for key, p in model.named_parameters() if not p.requires_grad],
        "evaluating": [key for key, module in model.named_modules() if not module.training],
        **state,
    }


def rebuild(kind: type, state: dict[str, Any]) -> nn.Module:
    """The inverse of `state_of`."""
    model = _without_weights(kind, state["config"])
    for key, attributes in state.get("attributes", {}).items():  # format 1 has none
        vars(model.get_submodule(key)).update(attributes)
    if "weights" not in state:
        return model
    try:
        model.load_state_dict(state["weights"], assign=True)
    except RuntimeError as error:
        raise ValueError(error) from error
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(key not in state["frozen"])
    for key, module in model.named_modules():
        module.training = key not in state["evaluating"]
    return model


def _without_weights(kind: type, config: Any) -> nn.Module:
    with torch.device("meta"):  # takes no memory and no random numbers
        return kind(**config)


def _layout(model: nn.Module) -> Any:
    """Classes go by name, as `fuse` gives a layer a subclass that computes the same."""
    layers = [
        (key, type(module).__module__, type(module).__qualname__, "forward" in vars(module))
        for key, module in model.named_modules(remove_duplicate=False)
    ]
    tensors = (*model.named_parameters(), *model.named_buffers())  # a tied one is listed once
    return layers, {key: tensor.shape for key, tensor in tensors}, set(model.state_dict())


def _changed_attributes(model: nn.Module, fresh: nn.Module) -> dict[str, dict[str, Any]] | None:
    """Those of each layer that differ from `fresh`'s, or None if one was deleted."""
    changes, keys = {}, {m: key for root in (model, fresh) for key, m in root.named_modules()}

    def described(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(described, value))
        return keys.get(value) if isinstance(value, nn.Module) else repr(value)

    for key, module in model.named_modules():
        now, at_first = vars(module), vars(fresh.get_submodule(key))
        if at_first.keys() - now.keys():
            return None
        changes[key] = {
            name: value
            for name, value in now.items()
            if name not in _NOT_ATTRIBUTES
            and (
                described(value) != described(at_first[name])
                if name in at_first
                else not name.startswith("_")  # where torch and other libraries keep their notes
            )
        }
    return {key: attributes for key, attributes in changes.items() if attributes}
