import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from mlfast import fuse, fusion_report
from tests.accuracy import assert_near
from tests.backends import launches


def test_runs_as_one_op_and_sees_a_fused_optimisers_update():
    model = nn.Sequential(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    fused, x = fuse(model), torch.randn(100, 1, 28, 28)
    with launches() as names, torch.profiler.profile() as profile:
        fused(x).sum().backward()
    assert "_direct_strip" in names
    assert not [event for event in profile.events() if "pool" in event.name or "relu" in event.name]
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
        "6": "conv alone: BatchNorm2d follows it",
        "8.conv": "conv alone: a custom forward calls it",
        "9": "unchanged: it is parametrized",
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
