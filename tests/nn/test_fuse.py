import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from mlfast import fuse, fusion_report
from tests.accuracy import assert_identical, assert_near
from tests.backends import launches


def test_runs_as_one_op_and_sees_a_fused_optimisers_update():
    model = nn.Sequential(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    fused, x = fuse(model), torch.randn(100, 1, 28, 28)
    with launches() as names:
        (out := fused(x)).sum().backward()
    assert "_direct_strip" in names
    assert all(hasattr(node, "variable") for node, _ in out.grad_fn.next_functions if node)
    torch.optim.Adam(fused.parameters(), lr=0.1, fused=True).step()
    assert_near(fused(x), model(x))


def test_report_says_what_and_why_not():
    class Custom(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(2, 2, 1)

    model = nn.Sequential(
        nn.Conv2d(2, 2, 1), nn.ReLU(), nn.AvgPool2d(2),
        nn.Conv2d(2, 2, 1), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True),
        nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), Custom(), weight_norm(nn.Conv2d(2, 2, 1)),
        nn.Linear(2, 2), nn.ReLU(),
    )  # fmt: skip
    assert {path: note.split(",")[0] for path, note in fusion_report(fuse(model)).items()} == {
        "0": "conv + ReLU + pool",
        "3": "conv + ReLU",
        "6": "conv + BatchNorm",
        "8.conv": "conv alone: a custom forward calls it",
        "9": "conv alone: Linear follows it",
        "10": "linear + ReLU",
    }


def test_parametrized_and_one_dimensional_layers():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.ReLU(), weight_norm(nn.Conv2d(4, 4, 3)), nn.ReLU(),
        nn.Flatten(2), nn.Conv1d(4, 4, 3), nn.ReLU(), nn.MaxPool1d(2),
    )  # fmt: skip
    x = torch.randn(2, 3, 9, 9)
    assert_near(fuse(model)(x), model(x))


def test_can_still_be_traced():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), torch.randn(1, 3, 5, 5)
    assert_near(torch.fx.symbolic_trace(fuse(model))(x), model(x))


@pytest.mark.parametrize("filters", [1, 32])
@pytest.mark.parametrize("moved", ["nothing", "input", "last weight"])
def test_result_has_the_stock_models_strides(moved, filters):
    model = nn.Sequential(
        nn.Sequential(nn.Conv2d(1 + (moved == "input"), 32, 3), nn.BatchNorm2d(32), nn.ReLU6()),
        nn.Sequential(nn.Conv2d(32, filters, 3), nn.BatchNorm2d(filters)),
    )
    x = torch.randn(4, model[0][0].in_channels, 20, 20)
    if moved == "input":
        x = x.to(memory_format=torch.channels_last)
    if moved == "last weight":
        model[1].to(memory_format=torch.channels_last)
    with launches() as names:
        out, expected = fuse(model)(x), model(x)
    assert ("_normalise_share" in names) or moved == "last weight"
    assert out.stride() == expected.stride()
    assert_near(out, expected)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"track_running_stats": False}, {"affine": False}]
)
def test_lone_norm_keeps_torchs_state(options):
    stock = nn.BatchNorm2d(32, **options)
    fused = fuse(copy.deepcopy(stock))
    for is_training in (True, True, False):
        x = torch.randn(4, 32, 16, 16).to(memory_format=torch.channels_last) + 1
        with launches() as names:
            assert_near(fused.train(is_training)(x), stock.train(is_training)(x))
        assert "_normalise_share" in names
        torch.testing.assert_close(fused.state_dict(), stock.state_dict())


def test_a_refused_input_counts_no_batch():
    model = fuse(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU()))
    before = copy.deepcopy(model.state_dict())
    for shape, message in [((2, 5, 4, 4), "channels"), ((3, 4, 4), "expected 4D input")]:
        with pytest.raises(ValueError, match=message):
            model(torch.randn(shape))
    assert_identical(model.state_dict(), before)
