"""Recognises the stock modules that can be fused."""

from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from mlfast.nn.cloning import original_class

_POOLS: dict[type, tuple[str, int]] = {
    nn.MaxPool1d: ("max", 1),
    nn.MaxPool2d: ("max", 2),
    nn.AvgPool1d: ("avg", 1),
    nn.AvgPool2d: ("avg", 2),
}


def has_global_hooks() -> bool:
    """Whether some hook watches every module."""
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_watched(module: nn.Module) -> bool:
    """Whether skipping this module's call could be noticed: it has hooks, or a patched forward."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in vars(module)
    )


def is_stock(module: Any, *kinds: type) -> bool:
    """Whether calling `module` does just what torch's class of one of these kinds does."""
    return original_class(module) in kinds and not is_watched(module)


def tiling_window(
    axes: int, kernel_size: Any, stride: Any, padding: Any, *flags: Any
) -> tuple[int, ...] | None:
    """The window of a pooling whose windows tile its input, with none of `flags` set."""

    def per_axis(value: Any) -> tuple[Any, ...]:
        values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
        return values * axes if len(values) == 1 else values

    window = per_axis(kernel_size)
    tiles = per_axis(stride or window) == window and per_axis(padding) == (0,) * axes
    return (
        window
        if tiles and not any(flags) and all(isinstance(side, int) for side in window)
        else None
    )


def pooling_of(module: Any, axes: int) -> dict[str, Any]:
    """The `pool` and `pool_size` that equal `module`; empty if there are none."""
    kind, its_axes = _POOLS.get(original_class(module), ("", 0))
    if its_axes != axes or is_watched(module):
        return {}
    options = vars(module)  # a module is slow to say that it lacks an attribute
    is_dilated = options.get("dilation", 1) not in (1, (1,) * axes)
    extras = (options.get(name) for name in ("ceil_mode", "return_indices", "divisor_override"))
    window = tiling_window(
        axes, module.kernel_size, module.stride, module.padding, is_dilated, *extras
    )
    return {"pool": kind, "pool_size": window} if window else {}
