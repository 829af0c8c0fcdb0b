"""Ways to call an op on its samples, for the contract tests of every device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.ops.samples import OPS

DIFFERENTIABLE = [op for op in OPS if not op.is_random]
CONSTANTS = {"weights", "running_mean", "running_var"}  # the kernels give these no gradient


def each(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.name)


def each_sample(ops):
    cases = [pytest.param(op, name, id=f"{op.name}-{name}") for op in ops for name in op.samples]
    return pytest.mark.parametrize(("op", "name"), cases)


def make(op, name="tiny", dtype=torch.float64, grad=False):
    sample = op.samples[name]()
    tensors = {key: tensor.to(dtype) for key, tensor in sample.tensors.items()}
    return (leaves(tensors) if grad and not op.is_random else tensors), sample.options


def leaves(tensors):
    return {key: t.detach().requires_grad_(key not in CONSTANTS) for key, t in tensors.items()}


def doubled(tensors):
    return {key: tensor.detach().double() for key, tensor in tensors.items()}


def run(op, tensors, options, **kwargs):
    torch.manual_seed(1)
    return op(tensors, options, **kwargs)


def gradients(outputs, tensors, cotangents):
    inputs = [tensor for tensor in tensors.values() if tensor.requires_grad]
    return torch.autograd.grad(outputs, inputs, [c.to(outputs[0]) for c in cotangents])


def values_and_gradients(op, tensors, options, function=None):
    torch.manual_seed(1)
    outputs = (function or op)(tensors, options)
    if op.is_random:
        return outputs
    return *outputs, *gradients(outputs, tensors, [torch.randn(out.shape) for out in outputs])


def as_function(op, tensors, options):
    """The op as a function of its tensors, by position."""
    return lambda *values: op(dict(zip(tensors, values, strict=True)), options)


def batched_names(tensors):
    return [
        key
        for index, key in enumerate(tensors)
        if index == 0 or key in ("residual", "weights", "queries")
    ]


def _reversed_axes(tensor):
    axes = list(reversed(range(tensor.ndim)))
    return tensor.permute(axes).contiguous().permute(axes)


def _with_gaps(tensor):
    return torch.stack((torch.full_like(tensor, torch.nan), tensor), -1)[..., 1]


def _channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


RELAYOUTS = [_reversed_axes, _with_gaps, _channels_last]


class KernelCalls(TorchDispatchMode):
    """Records the calls of our kernel ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "mlfast":
            self.calls.append((function, args))
        return function(*args, **(kwargs or {}))

    def opcheck(self):
        assert self.calls
        for function, args in self.calls:
            in_forward = "gradient" not in function.name()
            fresh = tree_map_only(
                torch.Tensor,
                lambda t, keep=in_forward: t.detach().requires_grad_(keep and t.requires_grad),
                args,
            )
            torch.library.opcheck(function, fresh)
