"""`batch_norm`, and the forms of it that go on to a residual and an activation."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlfast.kernels.epilogue import Curve
from mlfast.ops.checks import check_floating, check_tensors
from mlfast.ops.dispatch.backends import choose_kernel, has_open_sizes, on_gpu
from mlfast.ops.dispatch.internals import is_transformed
from mlfast.ops.dispatch.plans import Plan, planned
from mlfast.ops.dispatch.registry import needs_gradient, public_op
from mlfast.ops.norm.fused import channel_moments, fused_norm
from mlfast.ops.norm.reference import Ending, ended, scaled

_FEWEST_VALUES = 1 << 15  # below, torch is done before the kernels have started
_FEWEST_CHANNELS = 4  # to be worth a vector
_MOST_AXES = 4


def _is_channels_last(input: Tensor) -> bool:
    return input.stride(1) == 1 and input.shape[1] > 1


def _choose_backend(
    op: str, input: Tensor, others: list[Tensor | None], ending: Ending, obstacle: str | None = None
) -> str | None:
    before, activation, after = ending
    tensors = input, *others, before, after
    if on_gpu(input):  # a graph's norms run in torch beside the convolutions that were asked for
        return None
    if is_transformed():  # nor may an export's sizes be looked at
        return choose_kernel(op, *tensors)
    if input.ndim > _MOST_AXES:
        obstacle = "there is no kernel for three axes"
    elif any(x is not None and x.dtype != input.dtype for x in tensors):
        obstacle = "the tensors differ in dtype"
    elif any(x is not None and x.shape != input.shape for x in (before, after)):
        obstacle = "the residual is broadcast"
    elif activation.curve == Curve.GELU and input.dtype != torch.float32:
        obstacle = "GELU has a kernel for float32 only"
    is_large = has_open_sizes(input) or (
        input.numel() >= _FEWEST_VALUES and input.shape[1] >= _FEWEST_CHANNELS
    )
    wins = bool(is_large and _is_channels_last(input))
    return choose_kernel(op, *tensors, wins=wins, obstacle=obstacle)


def _run_kernel(
    input: Tensor, weight: Any, bias: Any, ending: Ending, *norm: Any, backend: str
) -> Tensor:
    before, (curve, *bounds), after = ending
    out = fused_norm(input, weight, bias, before, after, *norm, int(curve), *bounds, backend)
    return out if _is_channels_last(input) else out.contiguous()


def _check(input: Tensor, lines: dict[str, Tensor | None], training: bool) -> None:
    check_tensors(input=input, **lines, optional=tuple(lines))
    check_floating("input", input)
    if input.ndim < 2:
        raise ValueError(f"input must be (batch, channels, ...), got {tuple(input.shape)}")
    for name, line in lines.items():
        if line is None and name.startswith("running") and not training:
            raise ValueError(f"{name} must be a Tensor unless training, got None")
        if line is not None and (line.ndim == 0 or line.numel() != input.shape[1]):
            raise ValueError(f"{name} must have shape ({input.shape[1]},), got {tuple(line.shape)}")


def _norm_obstacle(input: Tensor, lines: list[Any], training: bool, eps: float) -> str | None:
    """torch serves the rare forms, and words the errors that it has for some of them."""
    mean, variance, *_ = lines
    if (mean is None) != (variance is None) or needs_gradient(mean, variance):
        return "the running statistics are not a pair of constants"
    if any(line is not None and line.ndim > 1 for line in lines):
        return "the numbers for each channel are not a vector"
    if not eps > 0:
        return "eps is not positive"
    is_single = training and not is_transformed() and input.numel() == input.shape[1]
    return "there is one value for each channel" if is_single else None


@planned
def _normaliser(
    input: Tensor,
    mean: Any,
    variance: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    eps: float,
    ending: Ending,
) -> Plan:
    """Plans all but the momentum, which a cumulative average changes on every call."""
    lines = {"running_mean": mean, "running_var": variance, "weight": weight, "bias": bias}
    _check(input, lines, training)
    obstacle = _norm_obstacle(input, [*lines.values()], training, eps)
    backend = _choose_backend("batch_norm", input, [*lines.values()], ending, obstacle)
    return lambda *_: backend


def normalise(
    input: Tensor,
    mean: Any,
    variance: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    ending: Ending,
) -> Tensor:
    """`batch_norm`, and then `ending`."""
    backend = _normaliser(input, mean, variance, weight, bias, training, eps, ending)
    if backend is None:
        out = F.batch_norm(input, mean, variance, weight, bias, training, momentum, eps)
        return ended(out, ending)
    if not training:
        moments = torch.stack((mean, variance)).double()
    else:
        moments, count = channel_moments(input.detach(), backend), input.numel() // input.shape[1]
        if mean is not None:  # through `data`, as torch's own update leaves the version unchanged
            estimates = moments.to(input.dtype)
            mean.data.lerp_(estimates[0], momentum)
            variance.data.lerp_(estimates[1] * (count / (count - 1)), momentum)
    norm = moments, bool(training), float(eps)
    return _run_kernel(input, weight, bias, ending, *norm, backend=backend)


@planned
def scale(input: Tensor, weight: Tensor | None, ending: Ending) -> Plan:
    """`input * weight`, and then `ending`. `weight` is (channels,), (images, channels) or None."""
    if backend := _choose_backend("activation", input, [weight], ending):
        no_norm = None, False, 0.0
        return lambda x, w, ending: _run_kernel(x, w, None, ending, *no_norm, backend=backend)
    return lambda x, w, ending: ended(scaled(x, w), ending)


@public_op(
    "(Tensor input, Tensor? running_mean, Tensor? running_var, Tensor? weight=None, "
    "Tensor? bias=None, bool training=False, float momentum=0.1, float eps=1e-05) -> Tensor"
)
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, on our kernels where they are faster.

    They serve channels-last inputs. They sum in float64, and subtract the mean before they scale,
    so data far from 0 keeps its digits.

    Examples
    --------
    >>> images = torch.randn(8, 16, 28, 28).to(memory_format=torch.channels_last) + 5
    >>> mean, variance = torch.zeros(16), torch.ones(16)
    >>> batch_norm(images, mean, variance, training=True).shape
    torch.Size([8, 16, 28, 28])
    >>> round(mean[0].item(), 1)
    0.5
    """
    if isinstance(input, Tensor) and on_gpu(input):  # to log that, or to refuse `use_backend`
        choose_kernel("batch_norm", input, obstacle="it has no GPU kernel")
    statistics = running_mean, running_var
    return normalise(input, *statistics, weight, bias, training, momentum, eps, Ending())


@public_op(
    "(Tensor input, Tensor running_mean, Tensor running_var, Tensor? weight, Tensor? bias, "
    "Tensor momentum, float eps) -> Tensor"
)
def _cumulative_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: Tensor,
    eps: float,
) -> Tensor:
    """`batch_norm` in training, for a momentum in a tensor. The compiler could not read that."""
    mean, variance = torch.zeros_like(running_mean), torch.zeros_like(running_var)
    out = F.batch_norm(input, mean, variance, weight, bias, True, 1.0, eps)
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance, momentum)
    return out
