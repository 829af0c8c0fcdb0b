"""Each kind of step of a captured graph: it runs on our kernels, and gives eager's result."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_leaves

from mlfast import freeze, fusion_report
from mlfast.graph import batching, layouts, windows
from mlfast.graph import operations as op
from mlfast.graph.segment import Segment
from mlfast.kernels.cpu.recording import Recording
from mlfast.kernels.epilogue import Pool
from tests.accuracy import assert_identical, assert_near
from tests.backends import launches, thread_count
from tests.guard_pages import guard_pages
from tests.nn.networks import with_trained_norms

C = 20  # more than one vector, and not a whole number of them


class Layers(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.run, self.norm, self.layer_norm = forward, nn.BatchNorm2d(C), nn.LayerNorm(C)
        self.a, self.b = nn.Conv2d(C, C, 1), nn.Conv2d(C, C, 3, padding=1, groups=C)
        self.wide, self.up = nn.Conv2d(2 * C, C, 1), nn.ConvTranspose2d(C, C, 3, 2, 1, 1)
        self.dense, self.signal = nn.Linear(C, C), nn.Conv1d(C, C, 7, 2, 3)
        self.scale = nn.Parameter(torch.randn(C, 1, 1))
        nn.init.normal_(self.layer_norm.weight), nn.init.normal_(self.layer_norm.bias)

    def forward(self, x):
        return self.run(self, x)


def _shuffle(m, x):
    y = m.a(x)
    batch, _, height, width = y.shape
    mixed = y.view(batch, 2, C // 2, height, width).transpose(1, 2).contiguous()
    return m.b(mixed.view(batch, C, height, width))


def _dense_block(m, x):
    features = [m.a(x)]
    features.append(m.b(torch.cat(features, 1)))
    features.append(m.wide(torch.cat(features, 1).relu()))
    return torch.cat(features, 1).sigmoid()


def _chunks(order):
    def forward(m, x):
        halves = m.a(x).chunk(2, 1)
        return m.wide(torch.cat([*(halves[at] for at in order), m.b(x)], 1)), halves[0].relu()

    return forward


def _after(function):
    return lambda m, x: function(m.a(x))


FORWARDS = {
    "norm, add, ReLU": lambda m, x: (m.norm(m.a(x)) + x).relu(),
    "residual after": lambda m, x: x + F.silu(m.b(x)),
    "norm first": lambda m, x: m.a(F.relu(m.norm(x))),
    "norm after ReLU": lambda m, x: m.norm(m.a(x).relu()),
    "scales": lambda m, x: (m.scale * m.a(x) / 3 - 1.5) * m.scale + m.scale,
    "far from 0": lambda m, x: m.a((x + 1000 - 1000.25) / 3),
    "gate": lambda m, x: (y := m.b(x)) * F.hardsigmoid(m.a(F.adaptive_avg_pool2d(y, 1))),
    "own product": lambda m, x: (y := m.a(x)) * y.sigmoid() + y * y,
    "channels last": lambda m, x: (
        m.dense(m.layer_norm(m.a(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2) * m.scale
    ),
    "mean": lambda m, x: m.dense(m.a(x).mean((2, 3))),
    "transposed": lambda m, x: m.norm(m.up(x)).relu(),
    "signal": lambda m, x: F.max_pool1d(m.signal(x.flatten(2)).relu(), 2).mean(-1, keepdim=True),
    "unbatched": lambda m, x: F.max_pool2d(m.a(x[0]).relu(), 2),
    "shuffle": _shuffle,
    "dense block": _dense_block,
    "chunks": _chunks((0, 1)),
    "swapped chunks": _chunks((1, 0)),
    "repeated part": lambda m, x: m.wide(torch.cat([y := m.a(x), y], 1)),
    "other axes": lambda m, x: torch.cat([torch.cat([m.a(x), x], 0), m.b(x).repeat(2, 1, 1, 1)], 3),
    "pools": _after(
        lambda y: (
            F.max_pool2d(y, 3, 2, 1),
            F.max_pool2d(y, (2, 3), 2, 1, 2, ceil_mode=True),
            F.avg_pool2d(y, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(y.relu(), 3, 1, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(y, (4, None)),
            F.adaptive_max_pool2d(y, 3),
        )
    ),
    "fused pools": lambda m, x: (F.avg_pool2d(m.a(x).relu(), 2), F.max_pool2d(m.b(x).relu(), 3)),
    "upsampling": _after(
        lambda y: (
            F.interpolate(y, scale_factor=2),
            F.interpolate(y, (13, 7), mode="nearest-exact"),
            F.interpolate(y, scale_factor=1.7, mode="bilinear"),
            F.interpolate(y, (20, 5), mode="bilinear", align_corners=True),
            F.interpolate(y.flatten(2), 50, mode="linear"),
        )
    ),
    "padding": lambda m, x: m.b(F.pad(m.a(x), (0, 1, 2, -1))),
    "aliased outputs": _after(lambda y: (y, y[:, 1:], y.flatten(1))),
}


def frozen_layers(forward, dtype=torch.float32):
    model = with_trained_norms(Layers(forward)).eval().to(dtype)
    return model, freeze(model)


@pytest.mark.parametrize("name", FORWARDS)
def test_matches_eager_in_values_and_strides(name):
    model, frozen = frozen_layers(FORWARDS[name])
    x = torch.randn(3, C, 9, 11)
    with mock.patch.object(Segment, "_call_ops", side_effect=AssertionError), launches() as names:
        with guard_pages(at_end=True):
            outputs = tree_leaves(frozen(x))
        with thread_count(3):
            assert_identical(tree_leaves(frozen(x)), outputs)
    assert names
    assert_near(outputs, tree_leaves(model(x)))
    assert [out.stride() for out in outputs] == [out.stride() for out in tree_leaves(model(x))]


@pytest.mark.parametrize("name", ["scales", "gate", "shuffle", "swapped chunks", "channels last"])
def test_any_size_layout_and_dtype_and_the_inputs_gradient(name):
    model, frozen = frozen_layers(FORWARDS[name], torch.float64)
    for shape in ((2, C, 6, 5), (4, C, 7, 9)):
        x = torch.randn(shape, dtype=torch.float64).to(memory_format=torch.channels_last)
        assert_near(tree_leaves(frozen(x)), tree_leaves(model(x)))
    outputs = [tree_leaves(network(x.requires_grad_()))[0] for network in (frozen, model)]
    assert outputs[0].stride() == outputs[1].stride()
    assert_near(*(torch.autograd.grad(out.sin().sum(), x) for out in outputs))


@pytest.mark.kernel
def test_activations_pools_and_norms_on_special_values():
    curves = F.relu6, F.leaky_relu, F.silu, F.gelu, F.hardswish, F.hardsigmoid, torch.sigmoid

    def forward(m, x):
        y = F.conv2d(x, torch.ones(C, 1, 1, 1), groups=C)
        tanh, normalised = F.gelu(y, approximate="tanh"), m.layer_norm(y.permute(0, 2, 3, 1) + 1)
        pools = F.max_pool2d(y, 3, 1, 1), F.interpolate(y, scale_factor=2), y.mean((2, 3))
        return *(curve(y) for curve in curves), tanh, normalised, *pools

    model, frozen = frozen_layers(forward)
    x = 4 * torch.randn(2, C, 5, 5)
    x[0, :5, 2, 2] = torch.tensor([math.nan, math.inf, -math.inf, -3e38, -200])
    with launches() as names:
        outputs = frozen(x)
    assert {"_map_run", "_pool_run", "_normalise_run", "_sum_share"} <= set(names)
    with mock.patch.object(F, "conv2d", lambda x, *_, **__: x):
        expected = model.double()(x.double())
    for out, exact in zip(outputs, expected, strict=True):
        torch.testing.assert_close(out, exact.float(), rtol=1e-5, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize("name", ["dense block", "chunks"])
def test_concatenation_takes_no_pass_of_its_own(name):
    _, frozen = frozen_layers(FORWARDS[name])
    x = torch.randn(1, C, 4, 4).to(memory_format=torch.channels_last)
    frozen(x)
    with launches() as names:
        frozen(x)
    assert "_copy_run" not in names


def test_outputs_that_share_memory_still_do():
    whole, part, flat = frozen_layers(FORWARDS["aliased outputs"])[1](torch.randn(2, C, 3, 3))
    whole.zero_()
    assert not part.any()
    assert not flat.any()


@pytest.mark.parametrize("name", ["gate", "dense block", "chunks", "channels last", "other axes"])
def test_a_large_batch_runs_in_parts_unless_images_mix(name):
    (model, frozen), x = frozen_layers(FORWARDS[name]), torch.randn(7, C, 6, 6)
    with launches() as whole:
        freeze(model)(x)
    with mock.patch.object(batching, "_CACHED_BYTES", x.nbytes // 3), launches() as in_parts:
        assert_near(tree_leaves(frozen(x)), tree_leaves(model(x)))
    assert len(in_parts) > len(whole)


def test_report_names_each_part_of_a_chain():
    _, frozen = frozen_layers(lambda m, x: x + F.gelu(m.norm(m.a(x)) * m.scale) + m.b(x).tanh())
    frozen(torch.randn(1, C, 4, 4))
    assert [fusion_report(frozen)[name] for name in "ab"] == [
        "conv + BatchNorm + scale + GELU + add",
        "conv alone: tanh follows it, which runs in torch",
    ]


@given(st.integers(1, 30), st.integers(1, 5), st.integers(1, 4), st.data(), st.booleans())
def test_windows_are_torchs(length, window, stride, data, rounds_up):
    padding, values = data.draw(st.integers(0, window // 2)), torch.rand(1, 1, length + window)
    pooling = op.Pooling(None, Pool.AVERAGE, 1, window, stride, padding, 1, rounds_up)
    table = windows.pooling_windows(pooling, values.shape[2], -1).table.tolist()
    averages = [values[0, 0, first : first + count].sum() / area for first, count, area in table]
    assert_near(
        torch.stack(averages), F.avg_pool1d(values, window, stride, padding, rounds_up)[0, 0]
    )


@pytest.mark.kernel
def test_a_shuffle_of_channels_moves_whole_vectors():
    def shuffle(halves):
        return layouts.reshape(halves.transpose(1, 2), (3, 2 * halves.shape[2], 7, 5))

    for half in (16, 37):
        halves = torch.randn(3, 7, 5, 2, half).permute(0, 3, 4, 1, 2)
        with launches() as names, guard_pages(at_end=True):
            mixed = Recording(shuffle, halves)(halves)
        assert "_interleave_run" in names
        assert_identical(mixed, F.channel_shuffle(halves.flatten(1, 2), 2))
