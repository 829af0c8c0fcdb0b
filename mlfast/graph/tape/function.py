"""A tape's two passes as one node of autograd."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from mlfast.graph.tape.passes import Forward, Passes
from mlfast.graph.tape.spare import Spare
from mlfast.ops.dispatch.internals import is_plain_cpu_call, is_transformed, keeps_graph, version
from mlfast.ops.dispatch.registry import needs_gradient


def _laid_out(tensor: Tensor, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    if tensor.stride() == strides and tensor.dtype == dtype:
        return tensor
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu").copy_(tensor)


class Recorded:
    """Does what `forward` launches, for values like `examples`.

    `in_ops` computes the same from the same values, in ops that autograd can follow. It serves
    where the backward pass is itself differentiated or transformed. `updated` are the positions of
    the running statistics that a call writes to.
    """

    def __init__(
        self,
        forward: Forward,
        in_ops: Callable[[list[Any]], Sequence[Tensor]],
        examples: Sequence[Any],
        updated: Collection[int],
    ) -> None:
        tracked = [isinstance(x, Tensor) and needs_gradient(x) for x in examples]
        self.passes, self.in_ops = Passes(forward, examples, tracked), in_ops
        self.updated = {at for at in updated if examples[at] is not None}
        self.others = [at for at in range(len(examples)) if at not in self.passes.needed]
        self.checked = [
            at for at in self.others if isinstance(examples[at], Tensor) and at not in self.updated
        ]
        needed = [examples[at] for at in self.passes.needed]
        self.needed_layouts = [(x.shape, x.stride(), x.dtype) for x in needed]

    def __call__(self, values: Sequence[Any], spare: Spare) -> Sequence[Tensor]:
        if any(self.passes.is_differentiable):
            return _Layers.apply(self, spare, *values)
        return self.passes.forward(values, spare.take(0))


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else version(tensor) for tensor in tensors]


def _gradients_by_ops(
    ctx: Any, others: Sequence[Any], needed: Sequence[Tensor], gradients: Sequence[Any]
) -> list[Any]:
    plan = ctx.plan
    values = dict(zip([*plan.others, *plan.passes.needed], [*others, *needed], strict=True))
    if _versions([values[at] for at in plan.checked]) != ctx.versions:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an "
            "inplace operation"
        )
    wanted, creates_graph = ctx.needs_input_grad[2:], torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views keep apart the inputs that depend on each other. The batch is counted only once.
        inputs = [
            x.view_as(x) if wanted[at] else x.clone() if at in plan.updated else x
            for at, x in sorted(values.items())
        ]
        pairs = [x for x in zip(plan.in_ops(inputs), gradients, strict=True) if x[1] is not None]
    sources = [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
    outputs, seeds = zip(*pairs, strict=True)
    found = iter(
        torch.autograd.grad(outputs, sources, seeds, create_graph=creates_graph, allow_unused=True)
    )
    return [next(found) if is_wanted else None for is_wanted in wanted]


class _Layers(torch.autograd.Function):
    """It saves only what its backward program reads, so other inputs may change as in torch."""

    @staticmethod
    def forward(ctx: Any, plan: Recorded, spare: Spare, *values: Any) -> tuple[Tensor, ...]:
        passes = plan.passes
        results = passes.forward(values, block := spare.take(passes.kept_bytes))
        ctx.save_for_backward(block, *[values[at] for at in passes.needed])
        ctx.plan, ctx.others = plan, [values[at] for at in plan.others]
        ctx.versions = _versions([values[at] for at in plan.checked])
        ctx.set_materialize_grads(False)
        constants = (
            x for x, flag in zip(results, passes.is_differentiable, strict=True) if not flag
        )
        ctx.mark_non_differentiable(*constants)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, others, (block, *needed) = ctx.plan, ctx.others, ctx.saved_tensors
        if not keeps_graph():  # or a loss that the caller keeps would keep the batch
            ctx.others = None
        if not (present := [gradient for gradient in gradients if gradient is not None]):
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled() or is_transformed() or not is_plain_cpu_call(present):
            return None, None, *_gradients_by_ops(ctx, others, needed, gradients)
        # A hook on saved tensors may return them in any layout.
        needed = [_laid_out(x, *form) for x, form in zip(needed, plan.needed_layouts, strict=True)]
        forms = zip(gradients, plan.passes.layouts, strict=True)
        seeds = [None if x is None else _laid_out(x, *form) for x, form in forms]
        return None, None, *plan.passes.backward(needed, block, seeds)
