"""What a step computes. This module does not import Numba."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

IDENTITY, RELU, SIGMOID, TANH = range(4)
#: A row's loss. The first takes a label; the others are sums over outputs z and their targets y of
#: ln(1 + e^z) - yz, (z - y)² / 2 and e^z - yz.
SOFTMAX, LOGISTIC, SQUARED, POISSON = range(4)
SGD, NESTEROV, ADAM = range(3)


class Recipe(NamedTuple):
    """What is the same for all steps."""

    activation: int
    loss: int
    method: int
    dropout: float = 0.0  # after each activation
    clip_norm: float = math.inf


class Rule(NamedTuple):
    """One step's numbers.

    It follows the gradient of `scale * Σ row weight * row loss + penalty / 2 * Σ weight²`, in which
    biases are not weights. With g = `gain` * the clipped gradient + `decay` * w:

        SGD       v = momentum * v + g;  w -= rate * v
        NESTEROV  likewise, but w -= rate * (g + momentum * v)
        ADAM      m and v average g and g², by `momentum` and `beta2`;
                  w = shrink * w - rate * m / (√v + eps)
    """

    rate: Any
    scale: Any = 1.0
    penalty: Any = 0.0
    gain: Any = 1.0
    decay: Any = 0.0
    momentum: Any = 0.0
    beta2: Any = 0.0
    eps: Any = 0.0
    shrink: Any = 1.0


RULE_FIELDS = len(Rule._fields)


def table_of(rule: Rule, steps: int) -> Tensor:
    """A row for each step, from fields that are numbers or arrays with one for each step."""
    table = np.empty((steps, RULE_FIELDS))
    for column, values in enumerate(rule):
        table[:, column] = values
    return torch.from_numpy(table)


class Batches(NamedTuple):
    """All examples, and which of them make up each step."""

    x: Any  # (examples, inputs)
    y: Any  # (examples, outputs), or (examples, 1) labels; in the dtype of x
    weights: Any  # (examples,)
    rows: Any  # the batches, end to end
    sizes: Any


class Outcome(NamedTuple):
    """What the steps saw, each before its own update."""

    losses: Any  # of each of `rows`, times its weight
    hits: Any  # the row's weight where `SOFTMAX` predicts its label, and otherwise 0
    squares: Any  # Σ weight² in each step, if any step has a penalty
