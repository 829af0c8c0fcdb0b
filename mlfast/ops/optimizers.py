"""Ways around `Optimizer.step`, whose Python takes longer than a small model's update."""

from collections.abc import Callable
from typing import Any

import torch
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
        and not any(map(group.get, ("amsgrad", "maximize", "decoupled_weight_decay")))
        and all(type(p) is torch.nn.Parameter and p.is_cpu for p in group["params"])
        and len({parameter.dtype for parameter in group["params"]}) == 1
    )


def quickest_step(optimizer: Any) -> Callable[[], Any]:
    """Return what does `optimizer.step()`, until its parameters, state or hooks are replaced."""
    if not _is_plain_fused_adam(optimizer) or is_watched(optimizer):
        return optimizer.step
    group = optimizer.param_groups[0]
    parameters = [parameter for parameter in group["params"] if parameter.requires_grad]
    state: list[list[torch.Tensor]] = []

    def step() -> None:
        gradients = [p.grad for p in group["params"] if p.grad is not None]
        is_usual = len(gradients) == len(parameters) and all(
            p.grad is not None and not p.grad.is_sparse for p in parameters
        )
        if not (is_usual and state):  # torch makes the state, and deals with all that is unusual
            optimizer.step()
            for name in ("exp_avg", "exp_avg_sq", "step") if is_usual else ():
                state.append([optimizer.state[parameter][name] for parameter in parameters])
            return
        (means, squares, counters), (beta1, beta2) = state, group["betas"]
        with torch.no_grad():
            torch._foreach_add_(counters, 1)
            torch._fused_adam_(
                parameters, gradients, means, squares, [], counters,
                lr=group["lr"], beta1=float(beta1), beta2=float(beta2), eps=group["eps"],
                weight_decay=group["weight_decay"], amsgrad=False, maximize=False,
            )  # fmt: skip

    return step
