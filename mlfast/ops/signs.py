"""The signs of the vectors that torch's solvers find, and whether their derivatives need care."""

import torch
from torch import Tensor

from mlfast.kernels.eigh_sign import TIE_IN_EPS
from mlfast.ops.dispatch.backends import choose_kernel
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.eigh_derivatives import are_close, is_cheap_to_read


def leading_signs(rows: Tensor) -> Tensor:
    """The sign, shaped (..., 1), that makes the largest entry of each row positive."""
    rows = rows.detach()
    highest, lowest = rows.amax(-1, keepdim=True), rows.amin(-1, keepdim=True)
    tied = highest.maximum(-lowest) * (1 - TIE_IN_EPS * torch.finfo(rows.dtype).eps)
    leader = highest + lowest
    if not is_cheap_to_read(rows) or (highest.minimum(-lowest) >= tied).any():  # the search is slow
        leader = rows.gather(-1, (rows.abs() >= tied).max(-1, keepdim=True).indices)
    return torch.ones_like(leader).copysign(leader)


def _review_in_torch(values: Tensor, rows: Tensor, are_singular: bool) -> tuple[Tensor, bool]:
    values, number = values.detach(), torch.finfo(values.dtype)
    if not are_singular:
        return leading_signs(rows), bool(are_close(values).any())
    safe, largest = number.tiny**0.5 / number.eps, values[..., 0]
    is_close = are_close(torch.nn.functional.pad(values.flip(-1), (1, 0)))
    return leading_signs(rows), bool((is_close | (largest <= safe) | (largest >= 1 / safe)).any())


@planned
def review(values: Tensor, rows: Tensor, are_singular: bool) -> Plan:
    """`leading_signs` of finite results on the CPU, and whether torch's derivatives may be wrong.

    They may if two values are close. Singular ones must also be clear of 0, and safe to square.
    """
    if not choose_kernel("signs", rows):
        return _review_in_torch
    from mlfast.kernels.cpu.eigh import review
    from mlfast.kernels.cpu.recording import Recording

    kernel = Recording(review.review, values, rows, are_singular)

    def plan(values: Tensor, rows: Tensor, _: bool) -> tuple[Tensor, bool]:
        signs, doubts = kernel(values, rows)
        return signs, any(doubts.tolist())

    return plan
