"""Checks the arguments that `gibbs` and `free_energy` share."""

from torch import Tensor

from mlfast.ops.checks import (
    check_floating,
    check_real,
    check_same_dtype,
    check_shape,
    check_tensors,
)
from mlfast.ops.precision import as_dtype, working_dtype


def check_arguments(
    visible: Tensor, weight: Tensor, visible_bias: Tensor, hidden_bias: Tensor
) -> None:
    """Check their types and shapes."""
    check_tensors(
        visible=visible, weight=weight, visible_bias=visible_bias, hidden_bias=hidden_bias
    )
    check_real("visible", visible)
    check_floating("weight", weight)
    check_same_dtype("weight", weight, visible_bias=visible_bias, hidden_bias=hidden_bias)
    if weight.ndim != 2 or weight.numel() == 0:
        raise ValueError(f"weight must be (n_visible, n_hidden), got {tuple(weight.shape)}")
    check_shape("visible_bias", visible_bias, weight.shape[:1])
    check_shape("hidden_bias", hidden_bias, weight.shape[1:])
    if visible.shape[-1:] != weight.shape[:1]:
        raise ValueError(
            f"visible must be (..., {weight.shape[0]}) for weight {tuple(weight.shape)}, "
            f"got {tuple(visible.shape)}"
        )


def as_operands(
    visible: Tensor, weight: Tensor, visible_bias: Tensor, hidden_bias: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Checked arguments in working precision, with `visible` as a matrix."""
    dtype = working_dtype(weight)
    rows = visible if visible.ndim == 2 else visible.reshape(-1, weight.shape[0])
    if weight.dtype != dtype:
        weight, visible_bias, hidden_bias = (
            t.to(dtype) for t in (weight, visible_bias, hidden_bias)
        )
    return as_dtype(rows, dtype), weight, visible_bias, hidden_bias
