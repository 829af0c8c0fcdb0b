"""`linear_relu`."""

from torch import Tensor

from mlfast.ops.checks import check_floating, check_same_dtype, check_shape, check_tensors
from mlfast.ops.dispatch.backends import choose_kernel, on_gpu
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.dispatch.registry import public_op
from mlfast.ops.precision import is_autocast
from mlfast.ops.product import plan_linear


@planned
def _checked_linear(input: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Plan:
    check_tensors(input=input, weight=weight, bias=bias, optional=("bias",))
    check_floating("input", input)
    if not is_autocast(input):
        check_same_dtype("input", input, weight=weight, bias=bias)
    if weight.ndim not in (1, 2):
        raise ValueError(f"weight must be (out_features, in_features), got {tuple(weight.shape)}")
    if input.shape[-1:] != weight.shape[-1:]:
        raise ValueError(
            f"input must be (..., {weight.shape[-1]}) to match weight, got {tuple(input.shape)}"
        )
    check_shape("bias", bias, weight.shape[:-1])

    if on_gpu(input):  # to log that, or to refuse `use_backend`
        choose_kernel("linear_relu", input, obstacle="it has no GPU kernel")
    return plan_linear(input, weight, bias, relu)


@public_op("(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor")
def linear_relu(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `relu(linear(input, weight, bias))`, with the arguments of `F.linear`.

    Examples
    --------
    >>> import torch
    >>> linear_relu(torch.tensor([1.0, -1.0]), torch.eye(2))
    tensor([1., 0.])
    """
    return _checked_linear(input, weight, bias, True)
