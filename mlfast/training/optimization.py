"""A run's optimiser, with its scheduler and its loss scaling."""

import contextlib
import copy
import inspect
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer, lr_scheduler

from mlfast.ops.optimizers import take_step
from mlfast.training import fingerprints

_STEP_BY_BATCH = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
_NO_EFFECT = ("fused", "foreach", "capturable", "last_epoch")  # on what a run computes
_MOST_STEPS_FORESEEN = 100_000  # about a second


def _adam(parameters: list[Any], lr: float) -> torch.optim.Adam:
    tensors = [p for item in parameters for p in (item["params"] if type(item) is dict else [item])]
    # The fused kernel walks a parameter's memory without regard to gaps in it.
    is_dense = all(
        p.is_floating_point()
        and not nn.parameter.is_lazy(p)
        and p.stride() == torch.empty_like(p, device="meta").stride()
        for p in tensors
    )
    return torch.optim.Adam(parameters, lr, fused=is_dense)


OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {"adam": _adam, "sgd": torch.optim.SGD}


def _parameters(model: Any, lr: float) -> list[Any]:
    """Frozen ones too, which get no gradient until a callback unfreezes them."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("the model has no parameter that requires a gradient")
    if hasattr(model, "parameter_groups"):
        return model.parameter_groups(lr)
    return [p for p in model.parameters() if p.is_floating_point() or p.is_complex()]


def _arguments(instance: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that are plain, and named like an argument of the constructor."""
    names = [
        name for name in inspect.signature(type(instance)).parameters if name not in _NO_EFFECT
    ]
    plain = (int, float, str, tuple, Counter)
    return {name: values[name] for name in names if isinstance(values.get(name), plain)}


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter group's plain options."""
    return {
        name: float(value) if isinstance(value, (float, Tensor)) else value
        for name, value in group.items()
        if name not in _NO_EFFECT
        and (isinstance(value, (int, float, str)) or name == "lr" or _are_floats(value))
    }


def _are_floats(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(item, (int, float)) for item in value)


def _is_landmark(step: int) -> bool:
    """Every step up to 128, and then 64 in each doubling."""
    return step % (1 << max(0, step.bit_length() - 7)) == 0


class Optimization:
    """Each of `optimizer` and `scheduler` is an instance, or a function that makes one."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        lr: float,
        scheduler: Any,
        schedule_every: str | None,
        scaled_on: torch.device | None,
        clip_norm: float | None,
    ) -> None:
        self.optimizer: Optimizer = (
            optimizer(_parameters(model, lr), lr=lr) if callable(optimizer) else optimizer
        )
        held = {parameter for group in self.optimizer.param_groups for parameter in group["params"]}
        if not any(
            parameter in held and parameter.requires_grad for parameter in model.parameters()
        ):
            raise ValueError("optimizer holds none of the model's trainable parameters")
        # A new scheduler on a used optimiser starts from wherever the last one left the rates.
        self._is_restarted = callable(scheduler) and "initial_lr" in self.optimizer.param_groups[0]
        self.scheduler = scheduler(self.optimizer) if callable(scheduler) else scheduler
        if self.scheduler is not None and self.scheduler.optimizer is not self.optimizer:
            raise ValueError(
                "scheduler belongs to another optimiser: pass that one as optimizer, or pass a "
                "function such as `lambda optimizer: StepLR(optimizer, 5)`"
            )
        self.schedules_batches = self.scheduler is not None and (
            schedule_every == "batch"
            or (schedule_every is None and isinstance(self.scheduler, _STEP_BY_BATCH))
        )
        self.scaler = None if scaled_on is None else torch.GradScaler(scaled_on.type)
        self.reevaluates = isinstance(self.optimizer, torch.optim.LBFGS)
        self.clip_norm = clip_norm
        if self.reevaluates and clip_norm is not None:
            raise ValueError("clip_norm would mislead L-BFGS, which needs the true gradient")

    def backward(self, loss: Tensor) -> None:
        """Compute the gradients of `loss`, scaled to fit float16 if need be."""
        (loss if self.scaler is None else self.scaler.scale(loss)).backward()

    def step(self, gradients: Callable[[], Tensor]) -> None:
        """Update the weights. `gradients` replaces their gradients, and returns the loss."""
        if self.reevaluates:
            self.optimizer.step(gradients)  # type: ignore[arg-type]
        else:
            gradients()
            if self.clip_norm is not None:
                self._clip(self.clip_norm)
            if self.scaler is None:
                take_step(self.optimizer)
            else:
                self.scaler.step(self.optimizer)
                self.scaler.update()
        if self.schedules_batches:
            self.scheduler.step()

    def _clip(self, norm: float) -> None:
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        gradients = [p.grad for p in parameters if p.grad is not None]
        dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        nn.utils.clip_grads_with_norm_(parameters, norm, nn.utils.get_total_norm(dense))

    def end_epoch(self, metrics: Mapping[str, float]) -> None:
        """Advance a scheduler that counts epochs."""
        if isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau):
            loss = metrics.get("val_loss", metrics["loss"])
            accuracy = metrics.get("val_accuracy", metrics.get("accuracy", -loss))
            self.scheduler.step(loss if self.scheduler.mode == "min" else accuracy)
        elif self.scheduler is not None and not self.schedules_batches:
            self.scheduler.step()

    def settings(self) -> dict[str, Any]:
        """What must be the same in a run that resumes this one."""
        return {
            "optimizer": type(self.optimizer).__name__,
            **_arguments(self.optimizer, self.optimizer.defaults),
            "clip_norm": self.clip_norm,
            "scheduler": (
                type(self.scheduler).__name__,
                self.schedules_batches,
                self.scheduler and _arguments(self.scheduler, vars(self.scheduler)),
            ),
        }

    def groups(self, model: nn.Module) -> list[Any]:
        """Each parameter group's present options, and which of the model's parameters it has."""
        places = {parameter: place for place, parameter in enumerate(model.parameters())}
        return [
            (_options(group), fingerprints.of_selection(list(map(places.get, group["params"]))))
            for group in self.optimizer.param_groups
        ]

    def schedule(self, epochs: int, batches: int) -> dict[int, Any]:
        """The groups' rates and momenta at steps of such a run, from a copy of the scheduler."""
        first, groups = getattr(self.scheduler, "last_epoch", None), self.optimizer.param_groups
        follows_metric = isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)
        if first is None or follows_metric or self._is_restarted:
            return {}
        shared: dict[int, Any] = {id(p): p for group in groups for p in group["params"]}
        shared[id(self.optimizer.state)] = defaultdict(dict)
        steps, schedule = epochs * (batches if self.schedules_batches else 1), {}
        # A schedule may end in an error, and warns that no optimiser steps.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            scheduler = copy.deepcopy(self.scheduler, shared)
            for step in range(first, min(steps, _MOST_STEPS_FORESEEN) + 1):
                if _is_landmark(step):
                    schedule[step] = [
                        float(value)
                        for group in scheduler.optimizer.param_groups
                        for value in (
                            group["lr"],
                            group.get("momentum", 0),
                            *group.get("betas", ()),
                        )
                    ]
                scheduler.step()
        return schedule

    def _parts(self) -> dict[str, Any]:
        parts = {"optimizer": self.optimizer, "scheduler": self.scheduler, "scaler": self.scaler}
        return {name: part for name, part in parts.items() if part is not None}

    def state_dict(self) -> dict[str, Any]:
        """What resuming needs."""
        return {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back a `state_dict`."""
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
