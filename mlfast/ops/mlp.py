"""Fused training steps for a stack of linear layers. The reference is autograd and torch.optim."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from mlfast.ops.dispatch.backends import choose_kernel
from mlfast.ops.dispatch.registry import KernelOp, unplanned
from mlfast.ops.optimizers import is_watched
from mlfast.ops.precision import is_autocast

#: Takes the batches' rows end to end, and their sizes. Returns each row's loss, and 1 for a hit.
Steps: TypeAlias = Callable[[Tensor, list[int]], tuple[Tensor, Tensor]]

_UNSUPPORTED = ("amsgrad", "maximize", "nesterov", "dampening", "differentiable", "capturable")
_MOST_ROWS = 4096  # the kernel pads each row, which for a whole table would take much memory
_MOST_WEIGHTS = 1 << 24  # with more, too few steps share the cost of packing them
# Rows times weights. Above it a step is all matrix products, at which torch may be as fast.
_MOST_PRODUCTS = 10**8


def _mlp_steps_cpu(
    x: Tensor,
    y: Tensor,
    rows: Tensor,
    sizes: Tensor,
    parameters: list[Tensor],
    moments: list[Tensor],
    rules: Tensor,
    is_sigmoid: bool,
) -> tuple[Tensor, Tensor]:
    from mlfast.kernels.cpu.mlp.steps import take_steps

    count = len(parameters)
    state = [parameters, *(moments[i : i + count] for i in range(0, len(moments), count))]
    return take_steps(x, y, rows, sizes, state, rules, is_sigmoid)


_mlp_steps = KernelOp(
    "_mlp_steps",
    "(Tensor x, Tensor y, Tensor rows, Tensor sizes, Tensor(a!)[] parameters, "
    "Tensor(b!)[] moments, Tensor rules, bool is_sigmoid) -> (Tensor, Tensor)",
    cpu=unplanned(_mlp_steps_cpu),
    fake=lambda x, y, rows, *_: (
        x.new_empty(rows.shape),
        x.new_empty(rows.shape, dtype=torch.uint8),
    ),
)


def _moments(optimizer: Optimizer, parameters: Sequence[Tensor], *names: str) -> list[Tensor]:
    """The optimiser's own tensors, so that its `step` and its checkpoints can go on from ours."""
    for parameter in parameters:
        for name in names:
            if optimizer.state[parameter].get(name) is None:
                optimizer.state[parameter][name] = torch.zeros_like(parameter)
    return [optimizer.state[parameter][name] for name in names for parameter in parameters]


def _sgd(optimizer: Any, parameters: Sequence[Tensor], steps: int) -> tuple[list[Tensor], Tensor]:
    group = optimizer.param_groups[0]
    rule = [float(group[name]) for name in ("lr", "weight_decay", "momentum")]
    moments = _moments(optimizer, parameters, "momentum_buffer") if group["momentum"] else []
    return moments, torch.tensor(rule, dtype=torch.float64, device="cpu").expand(steps, -1)


def _adam(optimizer: Any, parameters: Sequence[Tensor], steps: int) -> tuple[list[Tensor], Tensor]:
    group = optimizer.param_groups[0]
    lr, decay, eps = (float(group[name]) for name in ("lr", "weight_decay", "eps"))
    beta1, beta2 = map(float, group["betas"])
    decay, shrink = (0, 1 - lr * decay) if group["decoupled_weight_decay"] else (decay, 1)
    counters = [
        optimizer.state[parameter].setdefault("step", torch.zeros((), dtype=torch.float32))
        for parameter in parameters
    ]
    count = torch.arange(1, steps + 1, dtype=torch.float64, device="cpu") + float(counters[0])
    torch._foreach_add_(counters, steps)
    rules = count.new_tensor([lr, decay, beta1, beta2, eps, shrink]).repeat(steps, 1)
    root_correction = (1 - beta2**count).sqrt()
    rules[:, 0] *= root_correction / (1 - beta1**count)
    rules[:, 4] *= root_correction
    return _moments(optimizer, parameters, "exp_avg", "exp_avg_sq"), rules


_RULES = {SGD: _sgd, Adam: _adam, AdamW: _adam}


def _obstacle(optimizer: Any, parameters: Sequence[Tensor]) -> str | None:
    """Why the fused steps would differ from `backward` and `optimizer.step`."""
    group, *other_groups = optimizer.param_groups
    if type(optimizer) not in _RULES or any(map(group.get, _UNSUPPORTED)) or group.get("eps") == 0:
        return "there is no kernel for this optimiser or one of its options"
    if other_groups or sorted(map(id, group["params"])) != sorted(map(id, parameters)):
        return "the optimiser does not treat all weights alike, or layers share some"
    if not all(parameter.requires_grad for parameter in parameters):
        return "a parameter is frozen"
    if len({float(optimizer.state.get(p, {}).get("step", 0)) for p in parameters}) > 1:
        return "some parameters were frozen for earlier steps"
    if is_watched(optimizer) or any(
        parameter._backward_hooks or parameter._post_accumulate_grad_hooks
        for parameter in parameters
    ):
        return "a parameter or the optimiser has hooks"
    if is_autocast(parameters[0]) or torch.is_anomaly_enabled():
        return "autocast or anomaly detection is on"
    return None


def _take_steps(
    optimizer: Optimizer,
    parameters: list[Tensor],
    is_sigmoid: bool,
    x: Tensor,
    y: Tensor,
    rows: Tensor,
    sizes: list[int],
) -> tuple[Tensor, Tensor]:
    if int(rows.min()) < 0 or int(rows.max()) >= len(x):
        raise IndexError(f"the sampler must give rows from 0 to {len(x) - 1}")
    lowest, highest = y.index_select(
        0, rows
    ).aminmax()  # the kernel trusts them, and a callback may have written
    classes = max(2, len(parameters[-1]))
    if lowest < 0 or highest >= classes:
        raise ValueError(f"y must be labels below {classes}, got {lowest} to {highest}")
    moments, rules = _RULES[type(optimizer)](optimizer, parameters, len(sizes))
    for parameter in parameters:
        parameter.grad = None
    optimizer._opt_called = True  # type: ignore[attr-defined]  # or a scheduler warns
    with torch.no_grad():
        return _mlp_steps(
            x, y, rows, rows.new_tensor(sizes), parameters, moments, rules, is_sigmoid, "numba"
        )


def _wins(rows: int, weights: int) -> bool:
    from mlfast.kernels.cpu.target import OUTRUNS_BLAS

    fits = rows <= _MOST_ROWS and weights <= _MOST_WEIGHTS
    return fits and (OUTRUNS_BLAS or rows * weights <= _MOST_PRODUCTS)


def fused_steps(
    parameters: list[Tensor],
    is_sigmoid: bool,
    obstacle: str | None,
    optimizer: Optimizer,
    x: Tensor,
    y: Tensor,
    batch_size: int,
) -> Steps | None:
    """Return a function that trains on cross-entropy, or None if autograd must or is faster.

    `parameters` are each layer's weight and bias in turn. `obstacle` is the model's reason not to
    fuse, if it has one.
    """
    obstacle = obstacle or _obstacle(optimizer, parameters)
    if len({tensor.dtype for tensor in (x, *parameters)}) > 1:
        obstacle = "the layers' dtypes differ"
    widths = [x[0].numel(), *map(len, parameters[1::2])]
    if [p.shape[::-1] for p in parameters[::2]] != list(itertools.pairwise(widths)):
        obstacle = "the layers' shapes do not fit"
    weights = sum(map(Tensor.numel, parameters))
    if not choose_kernel(
        "MLP step", x, *parameters, wins=_wins(batch_size, weights), obstacle=obstacle
    ):
        return None
    return functools.partial(
        _take_steps, optimizer, parameters, is_sigmoid, x.reshape(len(x), -1), y.reshape(-1)
    )
