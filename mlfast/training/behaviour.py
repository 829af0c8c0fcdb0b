"""What a model, its loss and its metrics do on a few rows. Equal names and reprs prove little."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlfast.training import classification, fingerprints
from mlfast.training.calling import logits_of
from mlfast.training.modes import evaluating
from mlfast.training.objective import MOST_CLASSES, Objective
from mlfast.training.randomness import Randomness


def of_model_and_loss(goal: Objective, x: Sequence[Tensor], y: Tensor) -> dict[str, Any]:
    """With the model's present weights. A loss may depend on them too, as a penalty does."""
    loss, device = goal.criterion.loss, goal.like.device
    # Over many layers, rounding differs too much between machines and versions to compare.
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    conditions = f"{machine}, {torch.__version__}, {torch.get_num_threads()} threads"
    conditions += f", rows {fingerprints.of_tensors([*x, y])}"

    def outputs() -> Any:
        return goal.run(goal.model, [part.clone() for part in x], y)

    model = {conditions: lambda: logits_of(outputs())}
    losses = {conditions: lambda: goal.criterion(outputs(), y)}
    with evaluating(goal.model, loss):
        results = {"model": _results(model, device)}
        # A loss with weights of its own starts from other ones in each run.
        if not (isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters())):
            results["loss"] = _results(
                losses | _on_made_up_outputs(goal, goal.criterion, y), device
            )
    return results


def of_metrics(goal: Objective, metrics: Mapping[str, Any], y: Tensor) -> dict[str, Any]:
    """By name. They do not depend on the weights."""
    with evaluating(*metrics.values()):
        return {
            name: _results(_on_made_up_outputs(goal, goal.aligned(metric), y), goal.like.device)
            for name, metric in metrics.items()
        }


def _on_made_up_outputs(goal: Objective, function: Any, y: Tensor) -> dict[str, Callable[[], Any]]:
    """Calls on small and on large outputs. On the CPU, an invalid one only raises an error."""
    example, all_targets = goal.example_outputs, [y.cpu()]
    if not isinstance(example, Tensor):
        return {}
    are_classes = classification.are_labels(y) and (example.ndim, y.ndim) == (2, 1)
    if are_classes and (classes := classification.class_count(example)) <= MOST_CLASSES:
        all_targets.append(torch.arange(classes, device="cpu"))  # for a class's weight to show

    def call(targets: Tensor, low: float, high: float) -> Any:
        shape, dtype = (len(targets), *example.shape[1:]), goal.like.dtype
        outputs = torch.empty(shape, dtype=dtype, device="cpu").uniform_(low, high)
        return function(outputs, targets.clone())

    return {
        f"{tuple(example.shape[1:])} in {span}, targets {fingerprints.of_tensors([targets])}": (
            functools.partial(call, targets, *span)
        )
        for targets in all_targets
        for span in ((0, 1), (-10, 10))
    }


def _results(calls: Mapping[str, Callable[[], Any]], device: torch.device) -> dict[str, Any]:
    """The fingerprints of the calls that succeed, and give the same result twice."""

    def fingerprint(call: Callable[[], Any]) -> Any:
        with Randomness([device]).fixed():
            return fingerprints.of_values(call())

    results = {}
    for key, call in calls.items():
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            if fingerprints.agree(result := fingerprint(call), fingerprint(call)):
                results[key] = result
    return results
