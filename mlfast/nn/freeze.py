"""`freeze`: a snapshot of a model for inference.

Each module that holds a convolution tries to run as one rewritten graph. The graph is traced on the
first call, and checked against the module's own `forward` on that call's input. If it cannot be
traced or it differs, the module keeps its `forward`, in which its submodules try the same.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from mlfast.nn.cloning import Mixin, Model, clone, keeps_its_class, mix_in, original_class
from mlfast.nn.patterns import has_global_hooks
from mlfast.nn.rewriting import CONSTANTS, STATEFUL, Rewrite, rewrite
from mlfast.nn.snapshot import Snapshot
from mlfast.ops.backends import is_transformed
from mlfast.ops.precision import is_autocast
from mlfast.ops.registry import needs_gradient

_MOST_GRAPHS = 8  # for one module; a call with yet other arguments takes its `forward`


class Rewrites:
    """A module's rewrites, by kind of call. Copies and pickles start with none."""

    def __init__(self) -> None:
        self.snapshot: Snapshot | None = None
        self.by_call: dict[Any, Rewrite] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Rewrites, ()

    def find(self, module: nn.Module, leaves: list[Any], structure: TreeSpec) -> Rewrite | None:
        kind = _call_kind(leaves, structure)
        if kind is None or any(known.refusal == STATEFUL for known in tuple(self.by_call.values())):
            return None
        if self.snapshot is None or not self.snapshot.is_current():
            self.snapshot, self.by_call = Snapshot(module), {}
        # A graph has no record of custom backward passes or of `no_grad` blocks.
        if needs_gradient(*(x for x in leaves if isinstance(x, Tensor))) and not all(
            original_class(inner).__module__.startswith("torch.nn.") for inner in module.modules()
        ):
            return None
        by_call = self.by_call
        if kind not in by_call and len(by_call) < _MOST_GRAPHS:
            by_call[kind] = rewrite(module, leaves, structure)
        return by_call.get(kind)


def _call_kind(leaves: list[Any], structure: TreeSpec) -> tuple[Any, ...] | None:
    """What a graph is valid for; None if this call cannot use one."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if has_global_hooks() or not tensors:
        return None
    if is_transformed() or any(is_autocast(t) or type(t) is not Tensor for t in tensors):
        return None
    if not all(isinstance(leaf, (Tensor, *CONSTANTS)) for leaf in leaves):
        return None
    return structure, *(
        (x.dtype, x.ndim, x.is_contiguous(), x.stride()[1:2] == (1,))
        if isinstance(x, Tensor)
        else (type(x), x)
        for x in leaves
    )


class Frozen(Mixin):
    """Runs a module as a rewritten graph where that is the same function."""

    _rewrites: Rewrites | None = None  # a slice of a frozen Sequential has none

    def train(self: Any, mode: bool = True) -> Any:
        """A frozen model stays in evaluation mode."""
        return self

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        found = None
        if self._rewrites is not None and not torch.compiler.is_compiling():
            found = self._rewrites.find(self, leaves, structure)
        if found is None or found.graph is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        outputs, shape = tree_flatten(found.graph([x for x in leaves if isinstance(x, Tensor)]))
        pairs = zip(outputs, found.contiguous_outputs, strict=True)
        return tree_unflatten([out.contiguous() if wanted else out for out, wanted in pairs], shape)


def _private(tensor: Tensor) -> Tensor:
    copied = tensor.detach().clone()
    return nn.Parameter(copied, requires_grad=False) if isinstance(tensor, nn.Parameter) else copied


def freeze(model: Model) -> Model:
    """Return a snapshot of `model.eval()` that runs as fast as mlfast can make it.

    BatchNorm is folded, residual additions, ReLU and pooling are fused, weights are packed once,
    and activations stay channels-last between layers. The snapshot has its own weights, which take
    no gradient. `model` is not changed. See `fusion_report` for what was fused.

    Examples
    --------
    >>> model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
    >>> freeze(model)(torch.rand(2, 3, 8, 8)).shape
    torch.Size([2, 16, 6, 6])
    """
    with torch.inference_mode(False):
        frozen = clone(model, _private)
    frozen.eval()
    for module in frozen.modules():
        if any(isinstance(inner, nn.Conv2d) for inner in module.modules()) and not keeps_its_class(
            module
        ):
            mix_in(Frozen, module)
            vars(module)["_rewrites"] = Rewrites()
    return frozen
