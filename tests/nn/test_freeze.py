import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

from mlfast import freeze, fusion_report
from mlfast.models import CNN
from tests.accuracy import assert_identical, assert_near
from tests.backends import launches
from tests.nn.networks import Tricky, UNet, with_trained_norms


def test_folds_a_residual_block_and_packs_its_weights_once():
    model, x = with_trained_norms(BasicBlock(64, 64)).eval(), torch.randn(4, 64, 32, 32)
    frozen = freeze(model)
    assert "nothing yet" in fusion_report(frozen)[""]
    frozen(x)
    with launches() as names:
        assert_near(frozen(x), model(x))
    assert names == ["_winograd_block"] * 2
    assert fusion_report(frozen) == {
        "conv1": "conv + BatchNorm + ReLU",
        "conv2": "conv + BatchNorm + add + ReLU",
    }


@pytest.mark.parametrize(
    ("case", "path", "note"),
    [
        ("functional", "a", "conv + BatchNorm + add + ReLU + pool"),
        ("functional", "b", "conv + ReLU + pool"),
        ("second_consumer", "a", "conv"),
        ("data_dependent", "", "keeps its forward: it cannot be traced (TraceError"),
        ("isinstance", "", "keeps its forward: its traced graph does other operations"),
        ("counts_calls", "", "keeps its forward: its forward changes the module"),
    ],
)
def test_report(case, path, note):
    frozen = freeze(Tricky(case))
    frozen(torch.randn(1, 8, 8, 8))
    assert fusion_report(frozen)[path].split(": symbolically")[0] == note


def test_is_a_snapshot_in_evaluation_mode():
    model, x = UNet(), torch.randn(2, 3, 16, 16)
    frozen = freeze(model)
    expected = model.eval()(x)
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert_near(frozen.train()(x), expected)
    assert not frozen(x).requires_grad


def test_own_fused_layers():
    model, x = CNN((1, 16, 16), (8, 16), 10, 3), torch.randn(4, 1, 16, 16)
    frozen = freeze(model)
    assert_near(frozen(x), model(x))
    assert fusion_report(frozen)["features.1"] == "conv + ReLU + pool"


def test_optional_arguments_select_their_own_graph():
    class Masked(nn.Conv2d):
        def forward(self, x, mask=None, sign=1):
            out = sign * super().forward(x)
            return {"out": out if mask is None else out * mask}

    model, x = Masked(3, 4, 1), torch.randn(1, 3, 4, 4)
    frozen = freeze(model)
    for options in ({}, {"mask": torch.rand(4, 4)}, {"sign": -1}, {}):
        assert_near(frozen(x, **options)["out"], model(x, **options)["out"])


@pytest.mark.parametrize("stride", [1, 2])
def test_nan_empty_and_unbatched_inputs(stride):
    model = nn.Sequential(nn.Conv2d(32, 32, 3, stride, 1), nn.ReLU())
    frozen, x = freeze(model), torch.randn(8, 32, 40, 40)
    frozen(x)
    x[0, 0, 5, 5] = math.nan
    for batch in (x, x[:0], x[1]):
        assert_near(frozen(batch), model(batch))


def test_first_calls_from_several_threads_in_inference_mode():
    model, x = UNet().eval(), torch.randn(1, 3, 16, 16)
    with torch.inference_mode():
        frozen = freeze(model)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.inference_mode()(lambda m: m(x)), [frozen, model] * 8))
    assert_near(results, [model(x)] * 16)
    assert_identical(results[-2], frozen(x))


def test_python_randomness_keeps_the_forward():
    frozen = freeze(Tricky("python_random"))
    frozen(torch.randn(1, 8, 8, 8))
    assert fusion_report(frozen)[""].endswith("is random")


def test_output_layout_follows_each_input():
    model, x = nn.Conv2d(8, 8, 3), torch.randn(2, 8, 12, 12)
    frozen = freeze(model)
    for batch in (x.to(memory_format=torch.channels_last), x[:, :, 1:], x):
        assert frozen(batch).stride() == model(batch).stride()
