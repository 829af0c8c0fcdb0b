"""Ways around `Optimizer.step`, whose Python takes longer than a small model's update."""

from typing import Any

import torch
from torch.nn import Parameter
from torch.optim import Adam
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


def is_watched(optimizer: Any) -> bool:
    """Whether skipping `step` could be noticed, other than by a scheduler."""
    is_patched = "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")
    return is_patched or bool(
        _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
    )


def _is_plain_fused_adam(optimizer: Any) -> bool:
    group, *other_groups = optimizer.param_groups
    return (
        type(optimizer) is Adam
        and not other_groups
        and bool(group["fused"])
        and not (group["amsgrad"] or group["maximize"] or group["decoupled_weight_decay"])
        and not is_watched(optimizer)
    )


def take_step(optimizer: Any) -> None:
    """`optimizer.step()`. A usual step of fused Adam on the CPU goes straight to torch's kernel."""
    group = optimizer.param_groups[0]
    candidates = group["params"] if _is_plain_fused_adam(optimizer) else ()
    parameters = [parameter for parameter in candidates if parameter.grad is not None]
    states = [optimizer.state.get(parameter) for parameter in parameters]
    is_usual = all(states) and all(
        type(p) is Parameter
        and p.is_cpu
        and p.dtype == parameters[0].dtype
        and not p.grad.is_sparse  # type: ignore[union-attr]
        for p in parameters
    )
    if not (parameters and is_usual):
        optimizer.step()
        return
    means, squares, counters = (
        [s[name] for s in states] for name in ("exp_avg", "exp_avg_sq", "step")
    )
    (beta1, beta2), gradients = group["betas"], [parameter.grad for parameter in parameters]
    optimizer._opt_called = True  # or a scheduler warns
    with torch.no_grad():
        torch._foreach_add_(counters, 1)
        torch._fused_adam_(
            parameters, gradients, means, squares, [], counters,
            lr=group["lr"], beta1=float(beta1), beta2=float(beta2), eps=group["eps"],
            weight_decay=group["weight_decay"], amsgrad=False, maximize=False,
        )  # fmt: skip
