"""Makes a captured `torch.utils.checkpoint` a real one again, around a compiled body.

As captured, it is a mark for Inductor's partitioner. Run as it stands, it would draw other random
numbers in its second pass, and refuse a body that counts batches, as BatchNorm does.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint, noop_context_fn

from mlfast.ops.dispatch.internals import checkpoint_context, is_captured_checkpoint


def _checkpointed(body: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    def checkpointed(*arguments: Any) -> Any:
        # These name the devices whose generators are saved, and must not change meanwhile.
        watched = [x for x in arguments if isinstance(x, Tensor) and x.is_floating_point()]
        return checkpoint(lambda *_: body(*arguments), *watched, **options)

    return checkpointed


def restore_checkpoints(
    module: fx.GraphModule, compile_body: Callable[[fx.GraphModule], Callable[..., Any]]
) -> None:
    """Change the module's graph."""
    for node in filter(is_captured_checkpoint, module.graph.nodes):
        source, *operands = node.args
        body: Any = module.get_submodule(source.target)
        options = {
            **node.kwargs,
            "use_reentrant": False,  # a reentrant one would not reach the body's parameters
            "context_fn": checkpoint_context(body) or noop_context_fn,
        }
        if node.kwargs.get("use_reentrant", True):
            options["early_stop"] = False
        node.target = _checkpointed(compile_body(body), options)
        node.args, node.kwargs = tuple(operands), {}
