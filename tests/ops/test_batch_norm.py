import math

import pytest
import torch
import torch.nn.functional as F

from mlfast import ops
from mlfast.kernels.epilogue import IDENTITY, RELU, Activation, Curve
from mlfast.ops.norm.functional import normalise, scale
from mlfast.ops.norm.reference import Ending, ended, scaled
from tests.accuracy import assert_identical, assert_near
from tests.backends import launches, on_backend

ACTIVATIONS = [
    IDENTITY,
    RELU,
    Activation(low=-0.5, high=1.0),
    *(Activation(curve, slope=0.2) for curve in Curve if curve != Curve.CLAMP),
]


def images(*shape):
    return torch.randn(shape).to(memory_format=torch.channels_last)


def value_and_gradients(function, tensors, dtype):
    leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in tensors]
    out = function(*leaves)
    cotangent = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
    return out, *torch.autograd.grad(out, leaves, cotangent.to(dtype), materialize_grads=True)


def assert_kernel_matches_float64(function, *tensors):
    with on_backend("numba"):
        actual = value_and_gradients(function, tensors, torch.float32)
    with on_backend("reference"):
        assert_near(actual, value_and_gradients(function, tensors, torch.float64))


@pytest.mark.kernel
@pytest.mark.parametrize("merge", ["before", "after", None])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda a: f"{a.curve.name}{a.low}")
def test_norm_residual_and_activation(activation, training, merge):
    mean, variance = torch.randn(37), torch.rand(37) + 0.5

    def function(x, weight, bias, residual):
        ending = Ending(activation=activation, **{merge: residual} if merge else {})
        running = (line.to(x.dtype, copy=True) for line in (mean, variance))
        return normalise(x, *running, weight, bias, training, 0.1, 1e-5, ending)

    x, residual = images(3, 37, 5, 9), images(3, 37, 5, 9)
    assert_kernel_matches_float64(function, x, 2 * torch.randn(37), torch.randn(37), residual)


@pytest.mark.kernel
@pytest.mark.parametrize("shape", [(20,), (3, 20)])
def test_gates(shape):
    ending = Ending(activation=Activation(Curve.SILU))
    operands = images(3, 20, 13, 11), torch.randn(shape)
    assert_kernel_matches_float64(lambda x, gate: scale(x, gate, ending), *operands)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda a: f"{a.curve.name}{a.low}")
def test_kinks_and_tails_have_torchs_gradients(activation):
    x = torch.tensor([[-1e4, -200, -3, -0.5, 0, 1, 3, 200, 1e4]]).repeat(2, 1)
    ending = Ending(activation=activation)
    with on_backend("numba"):
        actual = value_and_gradients(lambda x: scale(x, None, ending), [x], torch.float32)
    expected = value_and_gradients(lambda x: ended(scaled(x, None), ending), [x], torch.float32)
    torch.testing.assert_close(actual, expected)


def test_an_infinite_value_passes_its_gradient_through_relu():
    x = torch.tensor([[math.inf, -math.inf]], requires_grad=True)
    with on_backend("numba"):
        scale(x, None, Ending(activation=RELU)).sum().backward()
    assert x.grad.tolist() == [[1, 0]]


@pytest.mark.parametrize("first", [1e4, 0.0], ids=["typical first pixel", "outlier first pixel"])
def test_data_far_from_zero_keeps_its_digits(first):
    x = images(8, 16, 40, 40) + 1e4
    x[0, :, 0, 0] = first

    def function(x, weight, bias):
        return ops.batch_norm(x, None, None, weight, bias, training=True)

    assert_kernel_matches_float64(function, x, torch.randn(16), torch.randn(16))


@pytest.mark.parametrize("momentum", [0.1, 1.0, 0.0])
def test_running_statistics(momentum, dtype):
    x = (3 * images(4, 32, 16, 16) + 2).to(dtype)
    running = torch.randn(2, 32, dtype=dtype).exp()
    exact = running.to(torch.float64, copy=True)
    with launches() as names:
        ops.batch_norm(x, *running, training=True, momentum=momentum)
    F.batch_norm(x.double(), *exact, training=True, momentum=momentum)
    assert "_sum_deviations" in names
    assert_near(running, exact)


def test_an_update_does_not_spoil_an_earlier_call_that_torch_served():
    running = torch.zeros(32), torch.ones(32)
    small, large = (images(4, 32, size, size).requires_grad_() for size in (2, 16))
    outputs = [ops.batch_norm(x, *running, training=True) for x in (small, large)]
    sum(out.sum() for out in outputs).backward()
    assert small.grad.abs().max() < 1e-4


def test_second_derivatives_where_the_input_depends_on_the_residual():
    def function(x, weight):
        ending = Ending(x, Activation(Curve.SILU))
        return normalise(x.sin(), None, None, weight, None, True, 0.1, 1e-5, ending)

    inputs = [tensor.double().requires_grad_() for tensor in (images(2, 3, 2, 2), torch.randn(3))]
    with on_backend("numba"):
        plain, recorded = (
            torch.autograd.grad(function(*inputs).sum(), inputs, create_graph=flag)
            for flag in (False, True)
        )
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    assert_near(recorded, plain)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 40_000), {"training": True}, "more than 1 value per channel"),
        ((4, 32, 16, 16), {"training": True, "eps": 0.0}, "eps must be positive"),
        ((4, 32, 16, 16), {"weight": torch.ones(3)}, r"weight must have shape \(32,\)"),
    ],
)
def test_errors_change_no_statistics(shape, options, message):
    running = torch.ones(2, shape[1])
    with pytest.raises(ValueError, match=message):
        ops.batch_norm(torch.randn(shape), *running, **options)
    assert_identical(running, torch.ones_like(running))
