"""Each algorithm of the convolution, on random layers of the kinds that it supports."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from mlfast import ops
from mlfast.kernels.cpu.conv import choice, depthwise, folded, pooled_gradient
from mlfast.kernels.cpu.conv.winograd import gradient as winograd_gradient
from mlfast.kernels.cpu.conv.winograd import signals
from mlfast.kernels.cpu.target import lane_count
from tests.accuracy import ROUNDED_TOLERANCE, assert_identical, assert_near
from tests.backends import on_backend, thread_count
from tests.guard_pages import guard_pages
from tests.ops import samples
from tests.ops.algorithms import preferring
from tests.ops.calls import RELAYOUTS, doubled, gradients, leaves

pytestmark = pytest.mark.kernel

LANES = lane_count(torch.float32)
ANY = {
    "kernel": [(1, 1), (3, 3), (2, 5), (1, 9)],
    "stride": [1, 2, (3, 1)],
    "dilation": [1, 1, 2],
    "widths": [(1, 3, 17), (1, 20, 48), (1, 150, 70), (3, 5, 2), (2, 33, 130)],
}
STRIPS = {"dilation": [1], "widths": [(1, 1, 32), (1, 3, 17), (1, 20, 48)]}
WINOGRAD = {"kernel": [(3, 3), (3, 3), (5, 5)], "stride": [1], "dilation": [1]}
LAYERS = {  # widths are the groups, and each one's channels and filters
    "implicit": ANY,
    "direct": ANY | STRIPS,
    "pooled": ANY | STRIPS | {"widths": [(1, 1, 6), (1, 6, 17), (1, 70, 67)], "pool": ["max"]},
    "folded": ANY | STRIPS | {"kernel": [(3, 3), (2, 5)], "stride": [1], "widths": [(1, 20, 3)]},
    "signal": STRIPS
    | {"kernel": [(1, 5), (1, 7), (1, 16)], "stride": [1, 2], "padding": [(0, 3)], "pool": [None]},
    "Winograd": WINOGRAD | {"widths": [(1, 3, 17), (1, 20, 48), (1, 70, 133), (1, 270, 9)]},
    "depthwise": {
        "kernel": [(3, 3), (5, 3), (2, 9)],
        "stride": [1, 2],
        "dilation": [1, 1, 2],
        "widths": [(LANES, 1, 1), (2 * LANES + 3, 1, 1), (LANES + 1, 2, 2), (3, LANES, LANES)],
    },
}


@pytest.mark.parametrize("algorithm", choice.FORWARD + choice.GRADIENT, ids=lambda a: a.name)
@settings(max_examples=20)
@given(data=st.data())
def test_matches_float64_with_the_same_bits_on_any_threads(algorithm, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    kinds = next(kinds for word, kinds in LAYERS.items() if word in algorithm.name)
    options = {name: draw(*choices) for name, choices in kinds.items()}
    kernel, (groups, channels, filters) = options.pop("kernel"), options.pop("widths")
    options = {
        "groups": groups,
        "padding": draw(0, 1, 3),
        "pool": draw(None, "max", "avg"),
    } | options
    size = [2 * side + data.draw(st.integers(4, 30)) for side in kernel]
    size = (1, 4 * size[1]) if "signal" in algorithm.name else size
    torch.manual_seed(0)
    shape = draw(1, 3), groups * channels, groups * filters, size, kernel
    # A residual needs the whole gradient of the sums, which then serves the weight too.
    has_residual = draw(True, False) and algorithm is not pooled_gradient.GRADIENT
    sample = samples.conv(*shape, draw(True, False), has_residual, **options)
    tensors = leaves({key: draw(*RELAYOUTS)(t.float()) for key, t in sample.tensors.items()})
    exact = leaves(doubled(tensors))
    expected = samples.stock_conv2d_relu(**exact, **options)
    tolerance, margin = (ROUNDED_TOLERANCE, 2e-2) if algorithm.is_rounded else (None, 1e-4)
    cotangent = torch.randn(expected.shape) * ~samples.conv_kinks(margin=margin, **exact, **options)

    def run():
        out = ops.conv2d_relu(**tensors, **options)
        return out, *gradients([out], tensors, [cotangent])

    with preferring(algorithm) as chosen, on_backend("numba"):
        with guard_pages(draw(True, False)), thread_count(1):
            results = run()
        with thread_count(3):
            assert_identical(run(), results)
    assert algorithm.name in chosen
    assert_near(results, [expected, *gradients([expected], exact, [cotangent])], 1, tolerance)


@pytest.mark.parametrize("group", [1, 4])
def test_nan_stays_in_its_own_group(group):
    images, weight = torch.randn(1, 32, 6, 6), torch.randn(32, group, 3, 3)
    images[0, 9] = math.nan
    with preferring(depthwise.FORWARD) as chosen, on_backend("numba"):
        out = ops.conv2d(images, weight, groups=32 // group)
    assert chosen == ["depthwise"]
    spoiled = out.isnan().any(3).any(2)[0].nonzero().flatten().tolist()
    assert spoiled == ([9] if group == 1 else [8, 9, 10, 11])


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("outlier", [math.nan, math.inf, -9999, -3.4e38])
def test_outlier_in_a_signal_reaches_only_the_outputs_that_read_it(outlier, stride):
    signal, weight = 1 + torch.rand(1, 20, 200), torch.randn(24, 20, 7) / 100
    signal[:, :, 150:] = 0
    clean = F.conv1d(signal.double(), weight.double(), stride=stride)
    signal[0, 3, 61] = outlier
    reads_it = F.max_pool1d(~(signal[:, 3].abs() < 9) * 1.0, 7, stride)[0] > 0
    with preferring(signals.FORWARD) as chosen, on_backend("numba"):
        out = ops.conv1d(signal, weight, stride=stride)
    assert chosen == [signals.FORWARD.name]
    assert_near(out[..., ~reads_it], clean[..., ~reads_it])
    assert (out[..., reads_it] - clean[..., reads_it]).abs().nan_to_num(99).mean() > 9
    assert not out[..., 150 // stride :].any()


@pytest.mark.parametrize("outlier", [math.nan, -math.inf])
def test_pooled_gradient_is_spoiled_by_an_input_under_no_winner(outlier):
    images, weight = torch.rand(2, 3, 12, 12), torch.rand(8, 3, 3, 3, requires_grad=True)
    images[1, 2, 5, 5] = outlier
    with preferring(pooled_gradient.GRADIENT) as chosen, on_backend("numba"):
        (ours,) = torch.autograd.grad(ops.conv2d_relu(images, weight, pool="max").sum(), weight)
    (theirs,) = torch.autograd.grad(F.max_pool2d(F.conv2d(images, weight).relu(), 2).sum(), weight)
    assert "pooled gradient" in chosen
    assert ours[:, 2].isnan().all()
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_folded_product_of_rows_that_read_only_padding():
    images, weight = torch.randn(2, 16, 9, 9), torch.randn(16, 3, 5, 5)
    options = {"stride": (7, 1), "output_padding": (6, 0)}
    with preferring(folded.FORWARD) as chosen, on_backend("numba"):
        padded = ops.conv2d(images, weight.transpose(0, 1), padding=8)
        transposed = ops.conv_transpose2d(images, weight, **options)
    assert chosen.count("folded") > 1
    assert_near(padded, F.conv2d(images.double(), weight.double().transpose(0, 1), padding=8))
    assert_near(transposed, F.conv_transpose2d(images.double(), weight.double(), **options))


def test_a_short_last_group_of_filters_sees_nothing_of_an_earlier_task():
    images, weight = torch.randn(1, 70, 10, 10), torch.randn(133, 70, 3, 3, requires_grad=True)
    cotangent, results = torch.randn(1, 133, 8, 8), []
    for count in (1, 3):
        with preferring(winograd_gradient.ROUNDED), on_backend("numba"), thread_count(count):
            results += torch.autograd.grad(ops.conv2d_relu(images, weight), weight, cotangent)
    assert_identical(*results)


def test_every_kind_of_work_has_a_rate_at_both_widths():
    problem = choice.Problem(torch.float32, 1, 1, 16, 16, (8, 8), (8, 8), (3, 3))
    for rates in json.loads(choice.RATES_FILE.read_text()).values():
        for algorithm in choice.FORWARD + choice.GRADIENT:
            kinds = algorithm.work(problem) | choice.traffic(problem, choice.Setting())
            assert rates[algorithm.name].keys() == {*kinds, choice.FURTHER_THREAD}
