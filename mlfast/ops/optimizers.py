"""Ways around `Optimizer.step`, whose Python takes longer than a small model's update."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import SGD, Adam, AdamW

from mlfast.kernels.cpu.mlp import recipe as terms
from mlfast.kernels.cpu.mlp.recipe import Rule
from mlfast.ops.dispatch import internals
from mlfast.ops.precision import is_autocast

_UNSUPPORTED = ("amsgrad", "maximize", "dampening", "differentiable", "capturable")


def obstacle(optimizer: Any, parameters: Sequence[Tensor]) -> str | None:
    """Why a kernel that follows `advance` would differ from `backward` and `optimizer.step`."""
    group, *other_groups = optimizer.param_groups
    has_option = any(map(group.get, _UNSUPPORTED)) or group.get("eps") == 0
    if type(optimizer) not in (SGD, Adam, AdamW) or has_option:
        return "there is no kernel for this optimiser or one of its options"
    if other_groups or sorted(map(id, group["params"])) != sorted(map(id, parameters)):
        return "the optimiser does not treat all weights alike, or layers share some"
    if not all(parameter.requires_grad for parameter in parameters):
        return "a parameter is frozen"
    if len({float(optimizer.state.get(p, {}).get("step", 0)) for p in parameters}) > 1:
        return "some parameters were frozen for earlier steps"
    if internals.is_step_watched(optimizer) or any(map(internals.has_gradient_hooks, parameters)):
        return "a parameter or the optimiser has hooks"
    if is_autocast(parameters[0]) or torch.is_anomaly_enabled():
        return "autocast or anomaly detection is on"
    return None


def method(optimizer: Any) -> int:
    """Its kind of update, for a `Recipe`."""
    if type(optimizer) is not SGD:
        return terms.ADAM
    return terms.NESTEROV if optimizer.param_groups[0]["nesterov"] else terms.SGD


def _state(optimizer: Any, parameters: Sequence[Tensor], name: str) -> list[Tensor]:
    """The optimiser's own tensors, so that its `step` and its checkpoints can go on from ours."""
    for parameter in parameters:
        if optimizer.state[parameter].get(name) is None:
            count = torch.zeros((), dtype=torch.float32, device="cpu")
            optimizer.state[parameter][name] = (
                count if name == "step" else torch.zeros_like(parameter)
            )
    return [optimizer.state[parameter][name] for parameter in parameters]


def advance(
    optimizer: Any, parameters: Sequence[Tensor], steps: int
) -> tuple[list[list[Tensor]], Rule]:
    """Count these steps as taken, and return the moments and the rule with which to take them."""
    group = optimizer.param_groups[0]
    lr, decay = float(group["lr"]), float(group["weight_decay"])
    for parameter in parameters:
        parameter.grad = None
    internals.note_step(optimizer)
    if type(optimizer) is SGD:
        moments = [_state(optimizer, parameters, "momentum_buffer")] if group["momentum"] else []
        return moments, Rule(lr, decay=decay, momentum=float(group["momentum"]))

    counters, (beta1, beta2) = _state(optimizer, parameters, "step"), map(float, group["betas"])
    count = np.arange(1, steps + 1) + float(counters[0])
    for counter in counters:
        counter.add_(steps)
    decay, shrink = (0, 1 - lr * decay) if group["decoupled_weight_decay"] else (decay, 1)
    root_correction = np.sqrt(1 - beta2**count)
    rate, eps = lr * root_correction / (1 - beta1**count), float(group["eps"]) * root_correction
    moments = [_state(optimizer, parameters, name) for name in ("exp_avg", "exp_avg_sq")]
    return moments, Rule(rate, decay=decay, momentum=beta1, beta2=beta2, eps=eps, shrink=shrink)


def _is_plain_fused_adam(optimizer: Any) -> bool:
    group, *other_groups = optimizer.param_groups
    return (
        type(optimizer) is Adam
        and not other_groups
        and bool(group["fused"])
        and not (group["amsgrad"] or group["maximize"] or group["decoupled_weight_decay"])
        and not internals.is_step_watched(optimizer)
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
    internals.note_step(optimizer)
    with torch.no_grad():
        internals.add_to_each(counters, 1)
        internals.fused_adam(
            parameters, gradients, means, squares, [], counters,
            lr=group["lr"], beta1=float(beta1), beta2=float(beta2), eps=group["eps"],
            weight_decay=group["weight_decay"], amsgrad=False, maximize=False,
        )  # fmt: skip
