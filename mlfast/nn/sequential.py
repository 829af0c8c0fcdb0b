"""Runs an `nn.Sequential` without calling each of its stock layers.

It looks at its layers on every call, so hooks, edits and slices made later need no attention.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlfast.graph import chains, eager
from mlfast.graph import operations as op
from mlfast.graph.operations import Chain, Operation
from mlfast.graph.patterns import BY_LAYER
from mlfast.nn.cloning import Mixin, in_precision_of, original_class
from mlfast.nn.layers import conv_arguments, norm_arguments
from mlfast.nn.runs import run_first_layers
from mlfast.ops.dispatch.internals import has_global_hooks, has_hooks, is_transformed

_NORM_RANKS: dict[type, tuple[int, ...]] = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,)}


def is_watched(module: nn.Module) -> bool:
    """Whether skipping this module's call could be noticed: it has hooks, or a patched forward."""
    return has_hooks(module) or "forward" in vars(module) or has_global_hooks()


def takes_our_norm(norm: nn.Module, rank: int) -> bool:
    """Not for a rank that it refuses, nor under the compiler, whose back end fuses torch's op."""
    return rank in _NORM_RANKS[original_class(norm)] and not torch.compiler.is_compiling()


def usual_rank(layer: Any) -> int:
    """That of a batch for the layer that starts a chain."""
    return 2 + len(layer.kernel_size) if isinstance(_read(layer), op.Convolve) else 2


def flat_layers(sequential: Any) -> list[nn.Module]:
    """Its layers, with those of the Sequentials among them that need not be called."""
    layers: list[nn.Module] = []
    for layer in sequential:
        kind = type(layer)
        is_plain = kind is nn.Sequential or (
            isinstance(layer, FusedSequential) and kind.__call__ is nn.Module.__call__
        )
        layers += flat_layers(layer) if is_plain and not is_watched(layer) else [layer]
    return layers


def _read(layer: nn.Module) -> Operation | None:
    """With a stand-in for each weight, which a parametrization would work out anew when asked."""
    pattern = BY_LAYER.get(original_class(layer))
    if pattern is None or is_watched(layer):
        return None
    return pattern.read(None, *map(vars(layer).get, pattern.attributes))


def _is_one_pass(chain: Chain) -> bool:
    if torch.compiler.is_compiling():
        return eager.is_one_op(chain)
    return bool(chain.affines) or eager.is_one_op(chain) or eager.has_costly_curve(chain)


def fusible_run(layers: Sequence[nn.Module], rank: int) -> tuple[int, Chain | None]:
    """How many of the first `layers` are fused, and their chain without its tensors."""
    found: tuple[int, Chain | None] = 1, None
    chain: Chain | None = None
    for count, layer in enumerate(layers, 1):
        step = _read(layer)
        if isinstance(step, op.BatchNorm):
            if (chain and chain.affines) or not takes_our_norm(layer, rank):
                break
        elif chain is None and not isinstance(step, (op.Convolve, op.Dense)):
            break  # an activation, which may have to change the caller's tensor in place
        chain = chains.extend(chain, step, rank) if chain else chains.begin(step, rank)
        if chain is None:
            break
        if _is_one_pass(chain):
            found = count, chain
    return found


def _start(layer: Any, input: Tensor) -> Operation:
    pattern = BY_LAYER[original_class(layer)]
    if isinstance(layer, (nn.Conv1d, nn.Conv2d)):
        return pattern.read(*conv_arguments(layer, input, layer.weight, layer.bias))
    return pattern.read(input, *(getattr(layer, name) for name in pattern.attributes))


def _run_chain(chain: Chain, layers: Sequence[nn.Module], input: Tensor) -> Tensor:
    if not isinstance(chain.start, op.View):
        start = _start(layers[0], input)
        if not chain.affines:
            return eager.run_chain(chain._replace(start=start))
        input = eager.run_chain(Chain(start))  # an error leaves no batch counted
    (norm,) = (layer for layer in layers if original_class(layer) in _NORM_RANKS)
    affine = op.BatchNorm(None, *norm_arguments(norm))
    return eager.run_chain(chain._replace(start=op.View(input), affines=(affine,)))


def _may_record(input: Any) -> bool:
    is_eager = not torch.compiler.is_compiling() and type(input) is Tensor
    return is_eager and input.is_cpu and not (is_transformed() or has_global_hooks())


def run_layers(owner: nn.Module, layers: list[nn.Module], input: Any) -> Any:
    """What calling these `flat_layers` of `owner` in turn would return."""
    done = unrecorded = 0  # no recorded run starts before the layer `unrecorded`
    while done < len(layers):
        if done >= unrecorded and _may_record(input):
            count, result = run_first_layers(owner, layers[done:], input)
            unrecorded = done + count
            if result is not None:
                input, done = result, done + count
                continue
        rest = layers[done:]
        count, chain = fusible_run(rest, input.ndim) if isinstance(input, Tensor) else (1, None)
        if chain is None and _may_record(input) and isinstance(step := _read(rest[0]), op.Dense):
            chain = Chain(step)  # our product may be the faster one
        input = rest[0](input) if chain is None else _run_chain(chain, rest[:count], input)
        done += count
    return input


class FusedSequential(Mixin):
    """Runs an `nn.Sequential` as recorded runs of its layers, or else as chains of them."""

    def forward(self: Any, input: Any) -> Any:
        return in_precision_of(self, run_layers, self, flat_layers(self), input)
