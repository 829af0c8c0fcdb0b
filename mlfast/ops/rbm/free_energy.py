"""`free_energy` of a restricted Boltzmann machine's visible states."""

from typing import Any

from torch import Tensor

from mlfast.kernels.sizes import round_up
from mlfast.ops.checks import is_readable
from mlfast.ops.dispatch.backends import choose_kernel
from mlfast.ops.dispatch.internals import is_exporting
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.dispatch.registry import KernelOp, needs_gradient, public_op, unplanned
from mlfast.ops.precision import as_dtype, full_precision
from mlfast.ops.product import plan_linear, product
from mlfast.ops.rbm.arguments import as_operands, check_arguments
from mlfast.ops.rbm.units import Units, check_kind, softplus

_USUAL_DENSITY, _BREAK_EVEN_DENSITY = 0.2, 0.45


def _sum_softplus_cpu(
    visible: Tensor, weight: Tensor, hidden_bias: Tensor, keep_fields: bool
) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.cpu.rbm.free_energy import sum_softplus

    return sum_softplus(visible, weight, hidden_bias, keep_fields)


def _sum_softplus_fake(
    visible: Tensor, weight: Tensor, hidden_bias: Tensor, keep_fields: bool
) -> tuple[Tensor, Tensor]:
    rows = visible.shape[0]
    return weight.new_empty(rows), weight.new_empty(rows if keep_fields else 0, weight.shape[1])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.set_materialize_grads(False)


def _backward(
    ctx: Any, d_sums: Tensor | None, d_fields: Tensor | None
) -> tuple[Tensor | None, ...]:
    visible, weight, fields = ctx.saved_tensors
    if d_sums is not None:  # the fields get a gradient of their own only in a second derivative
        from_sums = d_sums[:, None] * fields.sigmoid()
        d_fields = from_sums if d_fields is None else d_fields + from_sums
    if d_fields is None:
        return None, None, None, None
    for_visible, for_weight, for_bias = ctx.needs_input_grad[:3]
    with full_precision(weight):
        return (
            product(d_fields, weight.T) if for_visible else None,
            product(visible.T, d_fields) if for_weight else None,
            d_fields.sum(0) if for_bias else None,
            None,
        )


_sum_softplus = KernelOp(
    "_sum_softplus",
    "(Tensor visible, Tensor weight, Tensor hidden_bias, bool keep_fields) -> (Tensor, Tensor)",
    cpu=unplanned(_sum_softplus_cpu),
    fake=_sum_softplus_fake,
    setup_context=_setup_context,
    backward=_backward,
)


def _is_large(visible: Tensor, weight: Tensor) -> bool:
    if not visible.is_cpu or is_exporting():
        return False
    rows = visible.shape[0]
    return rows >= 256 and rows * weight.numel() >= 1 << 22 and weight.shape[0] >= 64


def _is_sparse(visible: Tensor, hidden: int) -> bool:
    """The kernel works on 64 hidden units at a time, and gains by skipping zeros."""
    sample = visible[:: visible.shape[0] // 16].detach()
    density = (
        int(sample.count_nonzero()) / sample.numel() if is_readable(sample) else _USUAL_DENSITY
    )
    return density * round_up(hidden, 64) < _BREAK_EVEN_DENSITY * hidden


@planned
def _hidden_part(visible: Tensor, weight: Tensor, hidden_bias: Tensor, wins: bool) -> Plan:
    if backend := choose_kernel("free_energy", visible, weight, hidden_bias, wins=wins):
        keep_fields = needs_gradient(visible, weight, hidden_bias)
        return lambda v, w, c, _: _sum_softplus(v, w, c, keep_fields, backend)[0]
    linear = plan_linear(visible, weight.T, hidden_bias, False)
    return lambda v, w, c, _: softplus(linear(v, w.T, c, False)).sum(1)


@planned
def _free_energy(units: str, *tensors: Tensor) -> Plan:
    check_arguments(*tensors)
    kind, is_large = Units(check_kind(units)), _is_large(*as_operands(*tensors)[:2])

    def run(_: str, visible: Tensor, weight: Tensor, *biases: Tensor) -> Tensor:
        rows, w, b, c = as_operands(visible, weight, *biases)
        wins = is_large and _is_sparse(rows, w.shape[1])  # by its values, so on each call
        with full_precision(w):
            energy = kind.bias_energy(rows, b) - _hidden_part(rows, w, c, wins)
        energy = energy if visible.ndim == 2 else energy.view(visible.shape[:-1])
        return as_dtype(energy, weight.dtype)

    return run


@public_op(
    "(Tensor visible, Tensor weight, Tensor visible_bias, Tensor hidden_bias, *, "
    'str units="bernoulli") -> Tensor'
)
def free_energy(
    visible: Tensor,
    weight: Tensor,
    visible_bias: Tensor,
    hidden_bias: Tensor,
    *,
    units: str = "bernoulli",
) -> Tensor:
    """Compute `-v·b - Σ softplus(c + vᵀW)`, which is `-log p(v)` up to a constant.

    For Gaussian units, `½‖v - b‖²` replaces `-v·b`. Half types are computed in float32, and
    autocast is ignored.

    Parameters
    ----------
    visible, weight, visible_bias, hidden_bias, units
        As in `gibbs`, but `visible` may hold any real values.

    Returns
    -------
    Tensor of shape `visible.shape[:-1]`, in the dtype of `weight`.

    Examples
    --------
    >>> import torch
    >>> free_energy(torch.ones(3), torch.zeros(3, 2), torch.zeros(3), torch.zeros(2))
    tensor(-1.3863)
    """
    return _free_energy(units, visible, weight, visible_bias, hidden_bias)
