"""Choosing among models."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from mlfast.training.early_stopping import EarlyStopping
from mlfast.training.metrics import BY_NAME
from mlfast.training.trainer import Trainer


class Selection(NamedTuple):
    """The best candidate's name and trainer, and every candidate's score."""

    name: Any
    trainer: Trainer
    scores: dict[Any, float]


def select(
    candidates: Mapping[Any, Trainer],
    train: Any,
    validation: Any,
    *,
    metric: str = "loss",
    mode: str | None = None,
) -> Selection:
    """Fit each candidate, and choose the one that does best on `validation`.

    The winner's score is flattered by the choice, so measure it again on a test set.

    Parameters
    ----------
    candidates : dict of Trainer
        Each with a model of its own. One that diverges scores NaN.
    metric, mode
        A key of `Trainer.evaluate`, and which way is better, as in `EarlyStopping`.
    """
    name = metric.removeprefix("val_")
    rule = EarlyStopping(monitor=name, mode=mode)
    if validation is None:
        raise ValueError("select needs validation data: `mlfast.split` makes some")
    trained = [p for c in candidates.values() for p in c.model.parameters() if p.requires_grad]
    if len(set(trained)) < len(trained):
        raise ValueError("candidates must not share weights, or each would go on from the last")
    scores, ranks = dict.fromkeys(candidates, math.nan), {}
    for key, trainer in candidates.items():
        with contextlib.suppress(FloatingPointError):
            trainer.fit(train, validation)
            results = trainer.evaluate(validation, [name] if name in BY_NAME else None)
            ranks[key], scores[key] = rule.score(results), float(results[name])
    if not any(map(math.isfinite, ranks.values())):
        raise ValueError(f"no candidate has a finite {name}, got {scores}")
    best = min(ranks, key=ranks.__getitem__)
    return Selection(best, candidates[best], scores)
