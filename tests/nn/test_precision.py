"""`precision="high"` through `freeze`, `fuse` and the compiler back end."""

import copy
import pickle

import pytest
import torch
from torch import nn

import mlfast
from mlfast.kernels.cpu.conv import choice
from mlfast.kernels.cpu.target import CPU_FEATURES, MULTIPLIES_HALVES
from mlfast.kernels.precision import HIGH, call_in
from tests.accuracy import ROUNDED_TOLERANCE, assert_identical, assert_near
from tests.ops.algorithms import preferring

pytestmark = pytest.mark.skipif(not MULTIPLIES_HALVES, reason="no fast 16-bit product")


def compiled(model, precision):
    torch.compiler.reset()
    return torch.compile(model, backend="mlfast", options={"precision": precision})


WAYS = [mlfast.freeze, mlfast.fuse, compiled]


def block():
    """Smooth, so that no gradient hangs on a rounding."""
    return nn.Sequential(
        nn.Conv2d(256, 256, 1, bias=False),
        nn.BatchNorm2d(256),
        nn.SiLU(),
        nn.Conv2d(256, 256, 3, 2),
    )


def images(dtype=torch.float32):
    return torch.randn(4, 256, 15, 15, dtype=dtype).to(memory_format=torch.channels_last)


def rounded_share(chosen):
    return sum(name.startswith("rounded") for name in chosen) / len(chosen)


@pytest.mark.parametrize("way", WAYS)
@torch.no_grad()
def test_inference_rounds_only_when_asked(way):
    model, x = block().eval(), images()
    with preferring() as chosen:
        assert_near(way(model, precision="high")(x), model(x), tolerance=ROUNDED_TOLERANCE)
        assert rounded_share(chosen) == 1
        chosen.clear()
        assert_near(way(model, precision="highest")(x), model(x))
        assert rounded_share(chosen) == 0


@pytest.mark.parametrize("make", [block, lambda: nn.Conv2d(256, 256, 3, 2)])
@pytest.mark.parametrize("way", WAYS[1:])
def test_all_three_passes_of_training_are_rounded(way, make):
    model, x = make(), images().requires_grad_()
    twin, cotangent = copy.deepcopy(model), torch.randn(4, 256, 7, 7)

    def step(network):
        out = network(x)
        return out, *torch.autograd.grad(out, (x, *network.parameters()), cotangent)

    fast = way(twin, precision="high")
    with preferring() as chosen, mlfast.use_backend("numba"):
        found = step(fast)
    assert rounded_share(chosen) == 1
    assert {algorithm.name for algorithm in choice.GRADIENT} & set(chosen)
    assert {tensor.dtype for tensor in found} == {torch.float32}
    assert_near(found, step(model), tolerance=ROUNDED_TOLERANCE)


def test_our_own_cnn_takes_the_precision_of_fuse():
    model, x = mlfast.models.CNN((256, 15, 15), [256], (), 10, stride=2), images()
    with preferring() as chosen:
        actual = mlfast.fuse(model, precision="high")(x)
    assert "rounded implicit product" in chosen
    assert_near(actual, model(x), tolerance=ROUNDED_TOLERANCE)


@pytest.mark.parametrize("way", WAYS[:2])
@torch.no_grad()
def test_copies_keep_the_precision_and_a_new_call_sets_it_anew(way):
    model, x = block().eval(), images()
    fast = way(model, precision="high")
    assert_identical(pickle.loads(pickle.dumps(fast))(x), fast(x))
    assert_near(way(fast)(x), model(x))
    assert fast.state_dict().keys() == model.state_dict().keys()


def test_float64_and_layers_that_would_not_gain_are_not_rounded(monkeypatch):
    def is_rounded(problem):
        return call_in(HIGH, choice.cheapest, choice.FORWARD, problem, choice.Setting()).is_rounded

    wide = choice.Problem(torch.float32, 1, 1, 256, 256, (14, 14), (14, 14), (1, 1))
    assert is_rounded(wide)
    assert not is_rounded(wide._replace(dtype=torch.float64))
    assert not is_rounded(wide._replace(groups=256, channels=1, filters=1))
    monkeypatch.setattr(choice, "MULTIPLIES_HALVES", False)
    assert not is_rounded(wide)


@pytest.mark.skipif(CPU_FEATURES.get("amx-bf16"), reason="torch's bfloat16 is faster")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_autocast_gets_its_dtype_from_rounded_products(way, dtype):
    model, x = block().train(way is not mlfast.freeze), images(dtype)
    twin = copy.deepcopy(model)
    fast, expected = way(twin, precision="high"), model(x.float())
    with preferring() as chosen, torch.autocast("cpu"):
        out = fast(x)
    assert rounded_share(chosen) == 1
    assert out.dtype == torch.bfloat16
    assert_near(out, expected, tolerance=2**-8)
    assert_near(twin[1].running_var, model[1].running_var, tolerance=ROUNDED_TOLERANCE)
    if model.training:
        pairs = (out, twin), (expected, model)
        slopes = [torch.autograd.grad(y.square().sum(), own[0].weight) for y, own in pairs]
        assert_near(*slopes, tolerance=2**-7)


@pytest.mark.parametrize("way", WAYS)
def test_other_precisions_are_refused(way):
    with pytest.raises(Exception, match="precision must be 'highest' or 'high', got 'medium'"):
        way(block(), precision="medium")(images())
