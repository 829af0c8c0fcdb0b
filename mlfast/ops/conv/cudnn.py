"""Chooses between the Triton kernels and cuDNN: by a fixed rule, or by timing both."""

import math
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlfast.kernels.epilogue import Pool
from mlfast.ops.checks import is_readable
from mlfast.ops.conv.arguments import Options, image_shape
from mlfast.ops.dispatch.internals import keep_gpu_busy, without_dispatch_modes
from mlfast.ops.precision import allows_tf32, autocast_dtype

type Tensors = tuple[Tensor, Tensor, Tensor | None, Tensor | None]
type Convolution = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, Options], Tensor]

_THIN = 8  # channels that cuDNN pads, and that we read one by one
_VECTORISED = 16, 32, 48, 64  # channels that we read 16 bytes at a time, and that fit one tile
_FEWEST_SUMS = 1 << 24  # below, torch should be done before the host has launched our kernels
_TRIALS = 5
_HEAD_START = 5_000_000  # GPU cycles, in which the host queues all launches of a trial


class Times(NamedTuple):
    """Milliseconds for one call."""

    device: float
    host: float

    def cost(self, is_captured: bool) -> float:
        """The host works ahead of the device, and not at all when a graph is replayed."""
        return self.device if is_captured else max(self.device, self.host)


#: Ours, then theirs. A call that is being captured cannot be timed, and finds its warm-up here.
_timed: dict[Hashable, tuple[Times, Times]] = {}


def rule_prefers_triton(input: Tensor, weight: Tensor, options: Options) -> bool:
    """Whether the layer is large, narrow and pooled, so that memory traffic sets its time."""
    if (
        options.pool == Pool.NONE
        or options.pool_size != (2, 2)
        or options.geometry.stride != (1, 1)
    ):
        return False
    filters, channels = weight.shape[:2]
    if math.prod((image_shape(input, options.axes)[0], filters, *options.size)) < _FEWEST_SUMS:
        return False
    has_tensor_cores = autocast_dtype(input) != torch.float32 or allows_tf32()
    return (filters <= _THIN or filters in _VECTORISED) and (
        channels <= _THIN or (has_tensor_cores and channels in _VECTORISED)
    )


def measure(work: Callable[[], object], device: torch.device) -> Times:
    """The least time that `work` takes in a few trials."""
    work()  # compiles, or lets cuDNN search
    trials = []
    with torch.cuda.device(device):
        for _ in range(_TRIALS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            keep_gpu_busy(_HEAD_START)
            start.record()
            began = time.perf_counter()
            work()
            host = 1000 * (time.perf_counter() - began)
            end.record()
            end.synchronize()
            trials.append((start.elapsed_time(end), host))
    return Times(*map(min, zip(*trials, strict=True)))


def _leaf(tensor: Tensor) -> Tensor:
    """A tensor outside the caller's graph, and one that autocast has no reason to cache."""
    return tensor.detach().to(autocast_dtype(tensor)).requires_grad_(tensor.requires_grad)


def _time(convolve: Convolution, tensors: Tensors, options: Options) -> Times:
    """Time the forward pass and whichever gradients the call needs."""

    def trial() -> None:
        out = convolve(input, weight, bias, residual, options)
        if out.requires_grad:
            needy = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
            torch.autograd.grad(out, needy, out.detach())

    # Checkpointing counts what a forward pass saves and runs, so it must not see the trials.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    # This thread holds the planners' lock, for which autograd's own thread would wait for ever.
    on_this_thread = torch.autograd.set_multithreading_enabled(False)
    with own_hooks, on_this_thread, without_dispatch_modes():
        leaves: Any = [None if tensor is None else _leaf(tensor) for tensor in tensors]
        input, weight, bias, residual = leaves
        try:
            return measure(trial, tensors[0].device)
        except torch.OutOfMemoryError:
            return Times(math.inf, math.inf)


def _case(tensors: Tensors, options: Options) -> Hashable:
    is_recorded = torch.is_grad_enabled()
    forms = tuple(
        None if t is None else (t.shape, t.stride(), is_recorded and t.requires_grad)
        for t in tensors
    )
    return forms, options, tensors[0].device, autocast_dtype(tensors[0]), allows_tf32()


def _may_time() -> bool:
    """Not where results must repeat: a race can end either way, and the two round differently."""
    cudnn = torch.backends.cudnn
    return cudnn.benchmark and not (
        cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    )


def _race(ours: Convolution, theirs: Convolution, tensors: Tensors, options: Options) -> bool:
    case, is_captured = _case(tensors, options), not is_readable(tensors[0])
    if case not in _timed:
        if is_captured:
            return rule_prefers_triton(*tensors[:2], options)
        _timed[case] = _time(ours, tensors, options), _time(theirs, tensors, options)
    our_times, their_times = _timed[case]
    return our_times.cost(is_captured) < their_times.cost(is_captured)


def triton_wins(
    ours: Convolution, theirs: Convolution, tensors: Tensors, options: Options
) -> bool | Callable[[], bool]:
    """Whether to take `ours`, for `choose_kernel`: the rule's answer, or a race to run."""
    input, weight = tensors[:2]
    if torch.compiler.is_compiling() or type(input) is not Tensor or not _may_time():
        return rule_prefers_triton(input, weight, options)
    return lambda: _race(ours, theirs, tensors, options)
