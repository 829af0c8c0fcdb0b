"""The algorithms of `precision="high"` on hard inputs. Random ones are in test_conv_algorithms."""

import math

import pytest
import torch
import torch.nn.functional as F

from mlfast import ops
from mlfast.kernels.cpu.conv import choice, implicit, implicit_gradient
from tests.accuracy import ROUNDED_TOLERANCE, assert_near
from tests.backends import on_backend
from tests.ops.algorithms import preferring

pytestmark = pytest.mark.kernel

CHANNELS, FILTERS = 261, 40  # a whole piece, and one of odd length


def each_rounded(algorithms):
    rounded = [algorithm for algorithm in algorithms if algorithm.is_rounded]
    return pytest.mark.parametrize("algorithm", rounded, ids=lambda a: a.name)


def operands(algorithm, channels=CHANNELS):
    size, kernel = ((1, 90), (1, 7)) if "signal" in algorithm.name else ((14, 15), (3, 3))
    return torch.randn(2, channels, *size), torch.randn(FILTERS, channels, *kernel) / 50


def convolve(algorithm, x, weight):
    with preferring(algorithm) as chosen, on_backend("numba"):
        out = ops.conv2d(x, weight)
    assert chosen == [algorithm.name]
    return out


def weight_gradient(algorithm, x, weight, cotangent):
    """Ours, and the exact one."""
    with preferring(algorithm) as chosen, on_backend("numba"):
        (found,) = torch.autograd.grad(ops.conv2d(x, weight.requires_grad_()), weight, cotangent)
    assert algorithm.name in chosen
    return found, torch.nn.grad.conv2d_weight(x.double(), weight.shape, cotangent.double())


def sizes(count, decades):
    return torch.logspace(-decades, decades, count)[torch.randperm(count), None, None]


def in_other_units(x, weight):
    units = sizes(x.shape[1], 12)
    return x * units, weight / units


def with_dead_channel(x, weight):
    x[:, 3], weight[:, 3] = 1e25, 0
    return x, weight


def with_one_product(x, weight):
    """Where a piece's whole norm is in one value, that value is the largest integer."""
    return x * (torch.arange(x.shape[1]) == 5)[:, None, None], weight.masked_fill(weight < 0.06, 0)


HARD = {
    "parallel rows, whose sums are the largest": lambda x, w: (x * 0 + 3, w * 0 - 2),
    "one product": with_one_product,
    "far from 0": lambda x, w: (x + 1e4, w),
    "huge": lambda x, w: (x * 1e24, w * 1e9),
    "tiny": lambda x, w: (x * 1e-15, w * 1e-9),
    "channels in other units": in_other_units,
    "filters of any size": lambda x, w: (x, w * sizes(len(w), 6)[:, None]),
    "a huge channel without weights": with_dead_channel,
    "heavy tails": lambda x, w: (x / torch.rand_like(x), w / torch.rand_like(w)),
    "mostly zeros": lambda x, w: (x * (torch.rand_like(x[:, :1]) < 0.1), w),
}


@pytest.mark.parametrize("kind", HARD)
@each_rounded(choice.FORWARD)
def test_the_stated_bound(algorithm, kind):
    x, weight = HARD[kind](*operands(algorithm))
    out, x, weight = convolve(algorithm, x, weight), x.double(), weight.double()
    largest = weight.abs().amax((0, 2, 3), keepdim=True).expand_as(weight)
    size = F.conv2d(x.square(), largest.square()).sqrt().norm()
    expected = F.conv2d(x, weight)
    assert (out - expected).norm() <= 1e-3 * max(size, expected.norm())


@each_rounded(choice.FORWARD)
def test_each_filter_and_image_keeps_its_own_digits(algorithm):
    x, weight = in_other_units(*operands(algorithm))
    of_images, of_filters = sizes(2, 5)[:, None], sizes(FILTERS, 4)
    out = convolve(algorithm, x * of_images, weight * of_filters[:, None])
    expected = F.conv2d(x.double(), weight.double())
    assert_near(out / of_images / of_filters, expected, tolerance=ROUNDED_TOLERANCE)


@pytest.mark.parametrize("outlier", [math.nan, math.inf, -9999, 1e9, -3.4e38])
@each_rounded(choice.FORWARD)
def test_outlier_reaches_only_the_outputs_that_read_it(algorithm, outlier):
    x, weight = operands(algorithm, 32)
    clean = F.conv2d(x.double(), weight.double())
    x[0, 3, x.shape[2] // 2, 8] = outlier
    out, expected = convolve(algorithm, x, weight), F.conv2d(x.double(), weight.double())
    is_apart = expected == clean
    assert (out - clean)[is_apart].abs().max() < 1e-2 * clean.std()
    assert torch.equal(out.isfinite(), expected.isfinite())


@pytest.mark.parametrize("outlier", [math.nan, math.inf])
@each_rounded(choice.FORWARD)
def test_weight_that_is_not_finite_spoils_only_its_filter(algorithm, outlier):
    x, weight = operands(algorithm, 32)
    weight[7, 3, 0, 1] = outlier
    out, others = convolve(algorithm, x, weight), torch.arange(FILTERS) != 7
    assert not out[:, 7].isfinite().any()
    assert_near(out[:, others], F.conv2d(x, weight[others]), tolerance=ROUNDED_TOLERANCE)


@each_rounded(choice.FORWARD)
def test_zeros_give_exactly_zero(algorithm):
    x, weight = operands(algorithm, 32)
    x[..., 3:] = 0
    assert not convolve(algorithm, x, weight)[..., 3:].any()


def test_products_are_rounded_and_unbiased():
    x, weight = torch.rand(1, 64, 20, 20) + 1, torch.rand(48, 64, 1, 1) + 1
    errors = convolve(implicit.ROUNDED, x, weight) / F.conv2d(x.double(), weight.double()) - 1
    assert errors.mean().abs() < 5e-6 < errors.std()


@each_rounded(choice.GRADIENT)
def test_gradient_of_each_weight_keeps_its_own_digits(algorithm):
    x, weight = operands(algorithm, 35)
    of_channels, of_filters = sizes(35, 8), sizes(FILTERS, 3) * 1e-15
    cotangent = torch.randn_like(F.conv2d(x, weight)) * of_filters
    found, expected = weight_gradient(algorithm, x * of_channels, weight, cotangent)
    units = of_channels * of_filters[:, None]
    assert_near(found / units, expected / units, tolerance=ROUNDED_TOLERANCE)


@each_rounded(choice.GRADIENT)
def test_no_data_pixels_without_a_gradient_cost_no_digits(algorithm):
    x, weight = operands(algorithm, 35)
    cotangent = torch.randn_like(F.conv2d(x, weight))
    x[..., 8:], cotangent[..., 6:] = -9999, 0
    assert_near(*weight_gradient(algorithm, x, weight, cotangent), tolerance=ROUNDED_TOLERANCE)


def test_nan_spoils_only_the_gradients_of_its_channel_or_filter():
    x, weight = operands(implicit_gradient.ROUNDED, 35)
    cotangent = torch.randn_like(F.conv2d(x, weight))
    x[0, 4, 7, 7] = cotangent[1, 9, 5, 5] = math.nan
    found, expected = weight_gradient(implicit_gradient.ROUNDED, x, weight, cotangent)
    assert_near(found, expected, tolerance=ROUNDED_TOLERANCE)
