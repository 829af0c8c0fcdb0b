"""Turns one kind of call of a module into a folded graph, and checks it against the module."""

import pickle
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from mlfast.nn.cloning import clone
from mlfast.nn.folding import fold_convolutions
from mlfast.nn.patterns import is_watched
from mlfast.nn.snapshot import Snapshot
from mlfast.nn.tracing import OperationLog, trace

CONSTANTS = (type(None), bool, int, float, str)
STATEFUL = "its forward changes the module"
_AGREEMENT = 1e-3  # relative L2: far above rounding, far below what a wrong fold gives

_tracing = threading.RLock()


@dataclass
class Rewrite:
    """The outcome of rewriting a module for one kind of call."""

    graph: nn.Module | None = None
    folded: dict[str, list[str]] = field(default_factory=dict)
    contiguous_outputs: list[bool] = field(default_factory=list)
    refusal: str = ""


def _agree(ours: Any, theirs: Any) -> bool:
    if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor)):
        return type(ours) is type(theirs) and isinstance(ours, CONSTANTS) and ours == theirs
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not ours.is_floating_point():
        return torch.equal(ours, theirs)
    is_finite = theirs.isfinite()
    error, size = (x[is_finite].double().norm() for x in (ours - theirs, theirs))
    return torch.equal(ours.isfinite(), is_finite) and bool(error <= _AGREEMENT * size)


def _tensors(leaves: list[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


class _Trial:
    """One call, on copies of the inputs, which a `forward` may change."""

    def __init__(self, function: Callable[[list[Any]], Any], leaves: list[Any]) -> None:
        self.inputs = [x.detach().clone() if isinstance(x, Tensor) else x for x in leaves]
        with torch.no_grad(), OperationLog(_tensors(self.inputs)) as log:
            self.outputs, self.structure = tree_flatten(function(self.inputs))
        self.operations = log.operations
        self.has_unsafe_write = log.has_unsafe_write or any(
            x not in log.derived for x in _tensors(self.outputs)
        )

    def agrees_with(self, other: "_Trial") -> bool:
        ours, theirs = self.outputs + self.inputs, other.outputs + other.inputs
        return self.structure == other.structure and all(map(_agree, ours, theirs))


def _throwaway(module: nn.Module) -> nn.Module:
    copy = clone(
        module, lambda tensor: tensor if isinstance(tensor, nn.Parameter) else tensor.clone()
    )
    copy._forward_hooks.clear()  # these fire around the graph
    copy._forward_pre_hooks.clear()
    return copy


def _random_state() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))


def _attempt(module: nn.Module, leaves: list[Any], structure: TreeSpec) -> Rewrite:
    traced, witness = _throwaway(module), _throwaway(module)

    def original(inputs: list[Any]) -> Any:
        args, kwargs = tree_unflatten(inputs, structure)
        return witness.forward(*args, **kwargs)

    before, random_state = Snapshot(witness), _random_state()
    expected = _Trial(original, leaves)
    if not before.is_current():
        return Rewrite(refusal=STATEFUL)
    if _random_state() != random_state:
        return Rewrite(refusal="its forward is random")
    if expected.has_unsafe_write:
        return Rewrite(refusal="its forward writes to a view or a constant, or returns a constant")
    with _tracing:
        graph = trace(traced, leaves, structure)
    # Equal results could be luck: a clamp that the trace has lost need not act on this input.
    if _Trial(lambda inputs: graph(_tensors(inputs)), leaves).operations != expected.operations:
        return Rewrite(refusal="its traced graph does other operations")
    folded = fold_convolutions(graph)
    if not _Trial(lambda inputs: graph(_tensors(inputs)), leaves).agrees_with(expected):
        return Rewrite(refusal="its rewritten graph gave another result")
    return Rewrite(
        graph, folded, [isinstance(x, Tensor) and x.is_contiguous() for x in expected.outputs]
    )


def rewrite(module: nn.Module, leaves: list[Any], structure: TreeSpec) -> Rewrite:
    """Rewrite `module` for calls like this one, whose `(args, kwargs)` come flattened."""
    if any(is_watched(inner) for inner in module.modules() if inner is not module):
        return Rewrite(refusal="a submodule has hooks")
    if any(parameter.requires_grad for parameter in module.parameters()):
        return Rewrite(refusal="its parameters need gradients")
    try:
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            return _attempt(module, leaves, structure)
    except Exception as error:  # user code can fail on a proxy in any way
        return Rewrite(refusal=f"it cannot be traced ({type(error).__name__}: {error})")
