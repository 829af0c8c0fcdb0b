"""Rewrites a traced graph: conv, BatchNorm, a residual, ReLU and pooling become one step."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from mlfast.nn.layers import ConvReLU2d, conv_arguments
from mlfast.nn.patterns import is_stock, pooling_of, tiling_window
from mlfast.ops.conv.arguments import check_convolution, with_activation
from mlfast.ops.conv.paths import activate
from mlfast.ops.conv.prepared import PreparedWeight

_RELUS = (F.relu, torch.relu, torch.relu_, "relu", "relu_")
_ADDS = (operator.add, torch.add, "add")
_ADDS_IN_PLACE = (operator.iadd, "add_")
_PURE_MODULES = (nn.Conv2d, nn.BatchNorm2d, nn.AvgPool2d, nn.MaxPool2d)


class FoldedConv(nn.Module):
    """A convolution with its BatchNorm folded in, and whatever it has absorbed after that."""

    def __init__(self, conv: nn.Conv2d, norm: Any) -> None:
        super().__init__()
        self.conv, self.absorbed = conv, ["conv"]
        self.relu, self.pooling = False, dict[str, Any](pool=None, pool_size=1)
        weight, bias = conv.weight, conv.bias
        if norm is not None:
            statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            weight, bias = fuse_conv_bn_weights(weight, bias, *statistics)
            self.absorbed.append("BatchNorm")
        self.prepared = PreparedWeight(weight.detach(), bias)

    def forward(self, input: Tensor, residual: Any = None) -> Tensor:
        input, weight, *arguments = conv_arguments(
            self.conv, input, self.prepared.weight, self.prepared.bias
        )
        options = check_convolution(input, weight, *arguments)
        if not self.relu:
            return self.prepared.convolve(input, None, options)
        fused = with_activation(options, input, weight, None, **self.pooling)
        shape = (*input.shape[:-3], weight.shape[0], *options.size)
        if residual is None or (
            isinstance(residual, Tensor)
            and (residual.shape, residual.dtype) == (shape, input.dtype)
        ):
            return self.prepared.convolve(input, residual, fused)
        return activate(self.prepared.convolve(input, None, options), residual, fused)  # broadcasts


def _functional_pooling(node: fx.Node) -> dict[str, Any]:
    def max_pool(
        input: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        return "max", tiling_window(
            2, kernel_size, stride, padding, dilation != 1, ceil_mode, return_indices
        )

    def avg_pool(
        input: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: Any = None,
    ) -> Any:
        return "avg", tiling_window(2, kernel_size, stride, padding, ceil_mode, divisor_override)

    readers: dict[Any, Callable[..., Any]] = {F.max_pool2d: max_pool, F.avg_pool2d: avg_pool}
    if node.target not in readers or len(node.all_input_nodes) > 1:
        return {}
    kind, window = readers[node.target](*node.args, **node.kwargs)
    return {"pool": kind, "pool_size": window} if window else {}


class _Folder:
    def __init__(self, graph: fx.GraphModule) -> None:
        self.graph = graph

    def module(self, node: fx.Node | None) -> Any:
        is_call = node is not None and node.op == "call_module"
        return self.graph.get_submodule(node.target) if is_call else None  # type: ignore[union-attr, arg-type]

    def successor(self, node: fx.Node) -> fx.Node | None:
        """The only reader of `node`, if nothing that runs in between can change a tensor."""
        if len(node.users) != 1:
            return None
        (user,), between = node.users, node.next
        while between is not user:
            module = self.module(between)
            if not (isinstance(module, FoldedConv) or is_stock(module, *_PURE_MODULES)):
                return None
            between = between.next
        return user

    def is_relu(self, node: fx.Node | None) -> bool:
        if node is None:
            return False
        return (
            is_stock(self.module(node), nn.ReLU)
            if node.op == "call_module"
            else node.target in _RELUS
        )

    def residual_added(self, node: fx.Node, add: fx.Node | None) -> fx.Node | None:
        """What `add` adds to `node`, if it is an addition that changes nothing else."""
        if add is None or add.op == "call_module" or add.kwargs or len(add.args) != 2:
            return None
        if add.target not in _ADDS and not (add.target in _ADDS_IN_PLACE and add.args[0] is node):
            return None
        return next((other for other in add.all_input_nodes if other is not node), None)

    def fold(self, start: fx.Node) -> FoldedConv:
        conv, chain, inputs = self.module(start), [start], [*start.args, *start.kwargs.values()]

        def absorb(*nodes: Any) -> fx.Node | None:
            chain.extend(nodes)
            return self.successor(chain[-1])

        following = absorb()
        is_fused_already = isinstance(conv, ConvReLU2d)
        norm = self.module(following)
        if (
            is_fused_already
            or not is_stock(norm, nn.BatchNorm2d)
            or norm.training
            or norm.running_mean is None
        ):
            norm = None
        step = FoldedConv(conv, norm)
        if is_fused_already:
            step.relu, step.pooling = True, {"pool": conv.pool, "pool_size": conv.pool_size}
            step.absorbed += ["ReLU"] + ["pool"] * bool(conv.pool)
            following = None
        elif norm is not None:
            following = absorb(following)

        residual = self.residual_added(chain[-1], following)
        if residual is not None and self.is_relu(self.successor(following)):  # type: ignore[arg-type]
            inputs.append(residual)
            step.absorbed.append("add")
            following = absorb(following)
        if self.is_relu(following):
            step.relu = True
            step.absorbed.append("ReLU")
            following = absorb(following)
            if following is not None and (
                pooling := pooling_of(self.module(following), 2) or _functional_pooling(following)
            ):
                step.pooling = pooling
                step.absorbed.append("pool")
                absorb(following)

        self.replace(chain, step, inputs)
        return step

    def replace(self, chain: list[fx.Node], step: FoldedConv, inputs: list[Any]) -> None:
        name, graph = f"{chain[0].name}_folded", self.graph.graph
        self.graph.add_module(name, step)
        with graph.inserting_after(chain[-1]):
            chain[-1].replace_all_uses_with(graph.call_module(name, tuple(inputs)))
        for node in reversed(chain):
            graph.erase_node(node)


def fold_convolutions(graph: fx.GraphModule) -> dict[str, list[str]]:
    """Rewrite `graph` in place. Returns what each convolution, by its path, now consists of."""
    folder, folded = _Folder(graph), {}
    for node in list(graph.graph.nodes):
        if is_stock(folder.module(node), nn.Conv2d) or (
            is_stock(folder.module(node), ConvReLU2d) and len(node.all_input_nodes) == 1
        ):
            folded[node.target] = folder.fold(node).absorbed
        elif (
            node.op == "call_method"
            and node.target == "view"
            and not any(isinstance(a, torch.dtype) for a in node.args)
        ):
            node.target = "reshape"  # activations are now channels-last, which `view` may refuse
    graph.recompile()
    return folded
