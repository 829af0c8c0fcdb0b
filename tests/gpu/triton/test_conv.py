import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mlfast
from mlfast import ops
from mlfast.kernels.gpu.conv import passes
from tests.accuracy import TOLERANCE, assert_identical, assert_near
from tests.backends import on_backend
from tests.gpu.triton.tensors import spread_out
from tests.ops.samples import conv as layer
from tests.ops.samples import conv_kinks, stock_conv2d_relu

PLANAR, INTERLEAVED = torch.contiguous_format, torch.channels_last
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def placed(tensors, device, dtype=F32, layout=PLANAR, frozen=()):
    return {
        name: tensor.to(
            device, dtype, memory_format=layout if tensor.ndim == 4 else PLANAR
        ).requires_grad_(name not in frozen)
        for name, tensor in tensors.items()
    }


def exact(tensors):
    return {
        name: tensor.detach().cpu().double().requires_grad_(tensor.requires_grad)
        for name, tensor in tensors.items()
    }


def with_gradients(out, tensors, cotangent):
    leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
    return [t.cpu() for t in (out, *torch.autograd.grad(out, leaves, cotangent.to(out)))]


def check(tensors, options, op=ops.conv2d_relu):
    """Compare the output and all gradients with float64, and return the kernels that ran."""
    doubles = exact(tensors)
    expected = stock_conv2d_relu(**doubles, **options)
    cotangent = torch.randn_like(expected).to(tensors["input"].dtype).double()
    cotangent[conv_kinks(**doubles, **options) & (expected != 0)] = 0
    with on_backend("triton") as kernels:
        out = op(**tensors, **options)
        actual = with_gradients(out, tensors, cotangent)
    assert_near(actual, with_gradients(expected, doubles, cotangent))
    assert {tensor.dtype for tensor in actual} == {tensors["input"].dtype}
    assert out.is_contiguous() == stock_conv2d_relu(**tensors, **options).is_contiguous()
    return kernels


LAYERS = {
    "one pixel": (lambda: layer(5, 3, 4, (1, 1), padding=1), F32, PLANAR),
    "odd sizes": (lambda: layer(3, 5, 7, (9, 11), padding=(0, 1), pool="max"), F32, INTERLEAVED),
    "wide padding": (lambda: layer(1, 2, 3, (3, 2), padding=3, bias=False), F32, PLANAR),
    "even kernel": (lambda: layer(2, 2, 5, (6, 7), (2, 4), padding="same"), F32, PLANAR),
    "large pool": (lambda: layer(2, 3, 4, (8, 7), pool="max", pool_size=(3, 2)), F32, PLANAR),
    "filter tiles": (lambda: layer(2, 35, 70, (3, 5), (1, 1), pool="avg"), F32, INTERLEAVED),
    "residual": (lambda: layer(2, 3, 6, (5, 7), padding=1, residual=True, pool="avg"), F32, PLANAR),
    "strided": (
        lambda: layer(2, 3, 5, (13, 20), (4, 3), stride=(2, 3), padding=(3, 1), pool="max"),
        F32,
        INTERLEAVED,
    ),
    "aligned": (lambda: layer(3, 16, 48, (7, 10), padding=1, pool="max"), F16, PLANAR),
    "aligned, in place": (lambda: layer(2, 32, 16, (6, 5), residual=True), BF16, INTERLEAVED),
    "aligned rows": (lambda: layer(2, 16, 64, (2, 32), padding=1, pool="max"), F16, PLANAR),
    "thin halves": (lambda: layer(2, 3, 16, (6, 7), padding=1, pool="avg"), BF16, PLANAR),
}


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients_match_float64(name, device):
    make, dtype, layout = LAYERS[name]
    sample = make()
    kernels = check(placed(sample.tensors, device, dtype, layout), sample.options)
    assert kernels.count("convolve_tile") == (1 if "stride" in sample.options else 2)
    assert {"route_gradient", "gradient_share", "add_shares"} <= set(kernels)


@pytest.mark.parametrize("pool", [None, "max", "avg"])
def test_first_layer_never_stores_the_gradient_of_its_sums(pool, device):
    sample = layer(5, 1, 6, (7, 9), padding=1, pool=pool)
    kernels = check(placed(sample.tensors, device, frozen=["input"]), sample.options)
    assert kernels == ["convolve_tile", "gradient_share", "add_shares"]


def test_plain_convolution(device):
    tensors = placed(layer(2, 16, 5, (5, 6), (2, 1)).tensors, device)
    doubles, cotangent = exact(tensors), torch.randn(2, 5, 4, 6)
    with on_backend("triton"):
        actual = with_gradients(ops.conv2d(**tensors), tensors, cotangent)
    assert_near(actual, with_gradients(F.conv2d(**doubles), doubles, cotangent))


def test_signal_without_a_batch(device):
    signal, weight = torch.randn(3, 150), torch.randn(4, 3, 5)
    with on_backend("triton"):
        out = ops.conv1d_relu(signal.to(device), weight.to(device), padding=2, pool="max")
    assert_near(out.cpu(), F.max_pool1d(F.conv1d(signal, weight, padding=2).relu(), 2))


def test_more_shares_than_are_added_at_once(device, monkeypatch):
    monkeypatch.setattr(passes, "_FEWEST_STEPS", 1)
    sample = layer(67, 1, 2, (1, 1), (1, 1))
    check(placed(sample.tensors, device, frozen=["input"]), sample.options)


def test_any_strides_and_offsets_past_32_bits(device):
    sample = layer(2, 3, 4, (4, 5), padding=1, residual=True, pool="max")
    tensors = {
        name: torch.stack((torch.full_like(tensor, math.nan), tensor), -1)[..., 1]
        for name, tensor in placed(sample.tensors, device, F16).items()
    }
    far = spread_out(tensors["input"], (1, 2**30 + 1, 2, 8), device)
    check(tensors | {"input": far}, sample.options)


@pytest.mark.parametrize("pool", [None, "max", "avg"])
def test_extreme_pixels_reach_only_the_outputs_that_read_them(pool, device):
    tensors = placed(layer(5, 2, 3, (6, 7)).tensors, device)
    with torch.no_grad():
        tensors["input"][:4, 1, 2, 3] = torch.tensor([math.nan, math.inf, -math.inf, -3.4e38])
        tensors["input"][0, 0, -1, -1] = math.nan
        with on_backend("triton"):
            out = ops.conv2d_relu(**tensors, padding=1, pool=pool).cpu()
    expected = stock_conv2d_relu(**exact(tensors), padding=1, pool=pool)
    assert_near(out, expected)
    assert_near(*(y.where(expected < 1e30, 0) for y in (out, expected)))


def test_nan_gradient_reaches_only_the_pixels_under_it(device):
    images, weight = torch.ones(1, 2, 6, 7, device=device), torch.ones(3, 2, 3, 3, device=device)
    weight[2] = -1
    cotangent = torch.ones(1, 3, 6, 7, device=device)
    cotangent[0, 0, 2, 3] = cotangent[0, 2, 5, 6] = math.nan  # the ReLU stops the second
    with on_backend("triton"):
        ops.conv2d_relu(images.requires_grad_(), weight, padding=1).backward(cotangent)
    expected = torch.zeros_like(images, dtype=torch.bool)
    expected[..., 1:4, 2:5] = True
    assert torch.equal(images.grad.isnan(), expected)


def test_pooling_ties_go_to_the_first_member_as_in_torch(device):
    tensors = placed({"input": torch.ones(1, 1, 4, 4), "weight": torch.ones(1, 1, 1, 1)}, device)
    doubles, cotangent = exact(tensors), torch.ones(1, 1, 2, 2)
    with on_backend("triton"):
        actual = with_gradients(ops.conv2d_relu(**tensors, pool="max"), tensors, cotangent)
    expected = stock_conv2d_relu(**doubles, pool="max")
    assert_near(actual, with_gradients(expected, doubles, cotangent))


def test_tf32_follows_the_flag_and_shrinks_nothing(device):
    tensors = {"input": torch.rand(2, 16, 6, 6) + 1, "weight": torch.rand(16, 16, 2, 2) + 1}
    tensors, cotangent = placed(tensors, device), torch.rand(2, 16, 5, 5) + 1
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True), on_backend("triton"):
        actual = with_gradients(ops.conv2d(**tensors), tensors, cotangent)
    doubles = exact(tensors)
    expected = with_gradients(F.conv2d(**doubles), doubles, cotangent)
    for ours, true in zip(actual, expected, strict=True):
        errors = ours / true - 1
        assert TOLERANCE[F32] < errors.abs().max() < 2**-11
        assert errors.mean().abs() < 2**-14  # cutting the operands' bits off would give 2^-11


def test_autocast_lowers_the_product_and_not_the_gradients(device):
    tensors = placed(layer(2, 3, 4, (6, 6)).tensors, device)
    with torch.autocast(device, F16):
        expected = stock_conv2d_relu(**tensors, pool="avg")
        with on_backend("triton"):
            out = ops.conv2d_relu(**tensors, pool="avg")
            with pytest.raises(RuntimeError, match="residual's dtype"):
                ops.conv2d_relu(**tensors, residual=torch.zeros(2, 4, 4, 4, device=device))
    assert out.dtype == expected.dtype == F16
    assert_near(out, expected)
    assert {t.dtype for t in torch.autograd.grad(out.sum(), list(tensors.values()))} == {F32}


def test_second_derivatives(device):
    def curvature(convolve, tensors):
        out = convolve(**tensors, pool="max")
        (slope,) = torch.autograd.grad(out.square().sum(), tensors["input"], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), tensors["weight"])[0].cpu()

    tensors = placed(layer(1, 2, 3, (6, 7)).tensors, device)
    with on_backend("triton"):
        actual = curvature(ops.conv2d_relu, tensors)
    assert_near(actual, curvature(stock_conv2d_relu, exact(tensors)))


def test_compiles_whole_with_dynamic_shapes(device):
    compiled = torch.compile(ops.conv2d_relu, fullgraph=True, dynamic=True, backend="aot_eager")
    sample = layer(2, 3, 4, (7, 6), pool="max", residual=True)
    assert "add_shares" in check(placed(sample.tensors, device), sample.options, compiled)


class Network(nn.Module):
    """A chain that is one op, and one with a norm and a residual."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3, padding=1, bias=False)
        self.norm, self.head = nn.BatchNorm2d(4), nn.Linear(24, 2)

    def forward(self, x):
        x = F.max_pool2d(self.first(x).relu(), 2)
        return self.head((self.norm(self.second(x)) + x).relu().flatten(1))


def test_frozen_model(device):
    model, images = Network().to(device).eval(), torch.randn(2, 3, 6, 8, device=device)
    with on_backend("triton") as kernels:
        out = mlfast.freeze(model)(images)
    assert kernels == ["convolve_tile"] * 2
    assert_near(out, model.double()(images.double()))


def test_training_through_the_compilers_back_end(device):
    model, images = Network().to(device), torch.randn(2, 3, 6, 8, device=device)
    double, cotangent = copy.deepcopy(model).double(), torch.randn(2, 2)
    with on_backend("triton") as kernels:
        out = torch.compile(model, backend="mlfast", fullgraph=True)(images)
        actual = with_gradients(out, dict(model.named_parameters()), cotangent)
    assert (kernels.count("convolve_tile"), kernels.count("add_shares")) == (3, 2)
    expected = with_gradients(double(images.double()), dict(double.named_parameters()), cotangent)
    assert_near(actual, expected)
    assert_near(model.norm.running_var, double.norm.running_var)


@pytest.mark.gpu
def test_models_on_the_default_path():
    model, images = Network().cuda().eval(), torch.randn(2, 3, 6, 8, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for fast in (mlfast.freeze(model), torch.compile(model, backend="mlfast")):
            assert_near(fast(images), model(images))


def test_results_repeat(device):
    sample = layer(9, 2, 3, (4, 4), padding=1, pool="max")
    tensors, cotangent = placed(sample.tensors, device), torch.randn(9, 3, 2, 2)
    with on_backend("triton"):
        first, second = (
            with_gradients(ops.conv2d_relu(**tensors, **sample.options), tensors, cotangent)
            for _ in range(2)
        )
    assert_identical(first, second)


@pytest.mark.parametrize(
    ("size", "dtype", "options", "reason"),
    [
        (8, torch.float64, {}, "torch.float64"),
        (8, F32, {"dilation": 2}, "groups or dilation"),
        (2**15 + 1, F32, {}, "too many pixels"),
    ],
)
def test_calls_that_are_left_to_torch(size, dtype, options, reason, device):
    one = torch.ones((), dtype=dtype, device=device)
    with mlfast.use_backend("triton"), pytest.raises(RuntimeError, match=reason):
        ops.conv2d(one.expand(1, 1, size, size), one.expand(1, 1, 3, 3), **options)
