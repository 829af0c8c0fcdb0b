import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mlfast import ops
from mlfast.kernels.cpu.conv import implicit
from mlfast.kernels.cpu.conv.winograd import forward as winograd
from mlfast.kernels.cpu.conv.winograd import gradient as winograd_gradient
from tests.accuracy import assert_identical, assert_near
from tests.backends import launches, on_backend
from tests.ops.algorithms import preferring
from tests.ops.samples import stock_conv2d_relu


@pytest.fixture(params=[winograd.FORWARD, winograd.LEAN, implicit.FORWARD], ids=lambda a: a.name)
def algorithm(request):
    """These layers are so small that the cost model would never choose Winograd's method."""
    with preferring(request.param, winograd_gradient.GRADIENT):
        yield


def layer(channels=8, dtype=torch.float32):
    """Inputs near 1, and weights that give outputs near 1."""
    images = 1 + 0.1 * torch.randn(2, channels, 14, 18, dtype=dtype)
    return images, torch.randn(12, channels, 3, 3, dtype=dtype) / math.sqrt(9 * channels)


@pytest.mark.parametrize(
    ("shape", "weight", "kernels"),
    [
        ((16, 64, 32, 32), (64, 64, 3, 3), {"_winograd_block", "_winograd_share"}),
        ((100, 1, 28, 28), (32, 1, 3, 3), {"_direct_strip"}),
        ((100, 1, 28, 28), (6, 1, 5, 5), {"_pooled_share"}),
    ],
)
def test_common_layers_use_kernels_by_default(shape, weight, kernels):
    weight = torch.randn(weight, requires_grad=True)
    with launches() as names:
        ops.conv2d_relu(torch.randn(shape), weight, padding=1, pool="max").sum().backward()
    assert kernels <= set(names)


@pytest.mark.kernel
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(4, 40), st.integers(4, 40)),
    st.integers(1, 40),
    st.tuples(st.integers(0, 3), st.integers(0, 3)),
    st.sampled_from([None, "max", "avg"]),
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_any_shape_matches_torch(shape, filters, padding, pool, layout):
    torch.manual_seed(0)
    images = torch.randn(shape, dtype=torch.float64).to(memory_format=layout).requires_grad_()
    weight = torch.randn(filters, shape[1], 3, 3, dtype=torch.float64, requires_grad=True)
    expected = stock_conv2d_relu(input=images, weight=weight, padding=padding, pool=pool)
    cotangent = torch.randn_like(expected)
    with on_backend("numba"):
        out = ops.conv2d_relu(images, weight, padding=padding, pool=pool)
    assert_near(out, expected)
    assert_near(*(torch.autograd.grad(y, (images, weight), cotangent) for y in (out, expected)))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("pool", [None, "max", "avg"])
@pytest.mark.parametrize("channels", [2, 8])
def test_non_finite_pixel_spreads_as_in_a_direct_convolution(
    value, pool, channels, backend, algorithm
):
    images, weight = layer(channels)
    images[1, 1, 5, 8] = images[0, 0, -1, -1] = value
    expected = stock_conv2d_relu(
        input=images.double(), weight=weight.double(), padding=1, pool=pool
    )
    assert_near(ops.conv2d_relu(images, weight, padding=1, pool=pool), expected)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_non_finite_weight_spoils_only_its_filter(value, backend, algorithm):
    images, weight = layer()
    weight[3, 2, 1, 0] = value
    assert_near(ops.conv2d_relu(images, weight), F.conv2d(images.double(), weight.double()).relu())


@pytest.mark.parametrize("no_data", [-9999, 1e9, -3.4e38])
@pytest.mark.parametrize("other_unit", [1, 1e7])
def test_no_data_pixel_does_not_leak(no_data, other_unit, backend, algorithm):
    images, weight = layer()
    images[:, 0] *= other_unit
    weight[:, 0] /= other_unit
    images[0, 3, 6, 7] = no_data
    elsewhere = torch.ones(2, 1, 14, 18, dtype=torch.bool)
    elsewhere[0, :, 5:8, 6:9] = False
    exact_weight = weight.double().requires_grad_()
    expected = F.conv2d(images.double(), exact_weight, padding=1).relu().where(elsewhere, 0)
    out = ops.conv2d_relu(images, weight.requires_grad_(), padding=1).where(elsewhere, 0)
    assert_near(out, expected)
    assert_near(
        torch.autograd.grad(out.sum(), weight), torch.autograd.grad(expected.sum(), exact_weight)
    )


@pytest.mark.parametrize("no_data", [-300, -9999, 1e9, -3.4e38, math.nan])
def test_no_data_pixel_stays_out_of_the_gradient_of_weights_that_are_0(no_data):
    images, weight = layer()
    weight[:, 3], images[0, 3, 6, 7] = 0, no_data
    cotangent = torch.randn(2, 12, 12, 16)
    cotangent[0, :, 4:7, 5:8] = 0
    with preferring(winograd_gradient.GRADIENT), on_backend("numba"):
        ops.conv2d(images, weight.requires_grad_()).backward(cotangent)
    expected = torch.nn.grad.conv2d_weight(images.double(), weight.shape, cotangent.double())
    assert_near(weight.grad[:, 3], expected[:, 3])
    assert_near(weight.grad, expected)


def test_blank_background_stays_exactly_zero(backend, algorithm):
    images, weight = layer()
    images[:, :, :, 6:] = 0
    bias = torch.zeros(12, requires_grad=True)
    out = ops.conv2d_relu(images, weight, bias, padding=1)
    assert not out[..., 7:].any()
    out.sum().backward()
    assert_identical(bias.grad, (out > 0).sum((0, 2, 3)).float())


def test_nan_gradient_reaches_only_the_pixels_under_it(backend, algorithm):
    images, weight = layer()
    cotangent = torch.ones(2, 12, 14, 18)
    cotangent[1, :, 6, 9] = math.nan
    ops.conv2d_relu(images.requires_grad_(), weight.abs(), padding=1).backward(cotangent)
    expected = torch.zeros_like(images, dtype=torch.bool)
    expected[1, :, 5:8, 8:11] = True
    assert torch.equal(images.grad.isnan(), expected)


@pytest.mark.parametrize("scale", [1e-30, 1e30, 1e37])
def test_any_scale(scale, backend, algorithm):
    images, weight = layer()
    assert_near(ops.conv2d_relu(images * scale, weight) / scale, F.conv2d(images, weight).relu())


def test_unbatched_input(backend, algorithm):
    images, weight = layer()
    residual = torch.randn(2, 12, 12, 16)
    out = ops.conv2d_relu(images[0], weight, residual=residual[0])
    assert_near(out, ops.conv2d_relu(images, weight, residual=residual)[0])


@pytest.mark.parametrize(
    "options", [{"groups": 2}, {"dilation": 2}, {"stride": 2}, {"padding": "valid"}]
)
def test_other_options_match_torch(options, backend, algorithm):
    images, weight = layer()
    weight = weight[:, : 8 // options.get("groups", 1)]
    assert_near(
        ops.conv2d_relu(images, weight, **options), F.conv2d(images, weight, **options).relu()
    )


def test_autocast_is_left_to_torch():
    images, weight = torch.randn(16, 64, 32, 32), torch.randn(64, 64, 3, 3)
    with launches() as names:
        assert ops.conv2d_relu(images, weight).dtype == torch.float32
        assert names
        names.clear()
        with torch.autocast("cpu"):
            assert ops.conv2d_relu(images, weight).dtype == torch.bfloat16
    assert not names


def test_pooling_saves_no_full_size_activation():
    images, weight = layer()
    saved = []
    with (
        on_backend("numba"),
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None),
    ):
        out = ops.conv2d_relu(images, weight.requires_grad_(), padding=1, pool="max")
    assert sum(t.nbytes for t in saved if t is not images and t is not weight) <= out.nbytes / 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weight": torch.zeros(4, 7, 3, 3)}, ValueError, "input must have 7 channels"),
        ({"weight": torch.zeros(4, 8, 3, 3).double()}, TypeError, "weight must be torch.float32"),
        ({"weight": torch.zeros(4, 8, 15, 3)}, ValueError, "input must cover the 15 x 3 kernel"),
        ({"weight": torch.zeros(4, 8, 3, 3, device="meta")}, ValueError, "weight must be on cpu"),
        ({"input": torch.zeros(1, 8, 5, 5).byte()}, TypeError, "input must have a floating"),
        ({"bias": torch.zeros(5)}, ValueError, r"bias must have shape \(12,\)"),
        ({"residual": torch.zeros(2, 12, 14, 18)}, ValueError, "residual must have shape"),
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"stride": 1.5}, TypeError, "stride must be an integer"),
        ({"padding": (1, 1, 1)}, ValueError, "padding must be one integer or two"),
        ({"padding": "full"}, ValueError, "padding must be 'same'"),
        ({"padding": "same", "stride": 2}, ValueError, "needs stride 1"),
        ({"groups": 5}, ValueError, "groups must divide"),
        ({"pool": "min"}, ValueError, "pool must be"),
        ({"pool": "max", "pool_size": 13}, ValueError, "pool_size must fit"),
    ],
)
def test_bad_arguments(arguments, error, message):
    images, weight = layer()
    with pytest.raises(error, match=message):
        ops.conv2d_relu(**{"input": images, "weight": weight} | arguments)


def test_thousands_of_channels_keep_their_digits(backend, algorithm):
    images, weight = torch.randn(1, 4096, 8, 8), torch.randn(16, 4096, 3, 3)
    assert_near(ops.conv2d(images, weight), F.conv2d(images.double(), weight.double()))


def test_a_repeated_call_skips_its_checks_but_a_changed_one_does_not():
    images, weight, bias = torch.randn(2, 3, 6, 6), torch.randn(4, 3, 3, 3), torch.randn(4)
    first = ops.conv2d_relu(images, weight, bias, pool="max")
    with mock.patch("mlfast.ops.conv.functional.check_convolution", side_effect=AssertionError):
        assert ops.conv2d_relu(images, weight, bias, pool="max").equal(first)
    assert ops.conv2d_relu(images, weight, bias, pool="avg").not_equal(first).any()
    assert ops.conv2d(images, weight, bias).min() < 0
    with pytest.raises(ValueError, match="bias must have shape"):
        ops.conv2d_relu(images, weight, bias[:3], pool="max")
    with on_backend("numba"):
        assert_near(ops.conv2d_relu(images, weight, bias, pool="max"), first)


def test_errors_of_signals_and_transposed_layers_speak_of_their_own_shapes():
    with pytest.raises(ValueError, match=r"cover the 9 kernel, got 5 with padding \(1,\)"):
        ops.conv1d(torch.zeros(2, 3, 5), torch.zeros(4, 3, 9), padding=1)
    with pytest.raises(ValueError, match="stride must be one integer, got"):
        ops.conv1d(torch.zeros(2, 3, 5), torch.zeros(4, 3, 1), stride=(1, 1))
    with pytest.raises(ValueError, match="input must have 4 channels"):
        ops.conv_transpose2d(torch.zeros(2, 3, 5, 5), torch.zeros(4, 3, 2, 2))
    with pytest.raises(ValueError, match="output_padding must be less than"):
        ops.conv_transpose2d(torch.zeros(2, 4, 5, 5), torch.zeros(4, 3, 2, 2), output_padding=1)
