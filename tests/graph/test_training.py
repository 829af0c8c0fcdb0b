"""Training through `fuse` and the compiler back end, against stock torch in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mlfast
from tests.accuracy import assert_near
from tests.backends import launches

DEPTH_SLACK = 10  # the errors of a dozen layers add up, in both passes


def unit(channels, filters, kernel, activation, **options):
    conv = nn.Conv2d(channels, filters, kernel, padding=kernel // 2, bias=False, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(filters), activation)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            unit(32, 64, 1, nn.Hardswish()), unit(64, 64, 3, nn.SiLU(), groups=64)
        )
        self.gate, self.project = nn.Conv2d(64, 64, 1), nn.Conv2d(64, 32, 1, bias=False)
        self.norm = nn.BatchNorm2d(32)

    def forward(self, x):
        wide = self.body(x)
        wide = wide * self.gate(F.adaptive_avg_pool2d(wide, 1)).sigmoid()
        return F.relu(self.norm(self.project(wide)) + x)


class Network(nn.Module):
    """Its layers are just large enough to get the kernels by default."""

    def __init__(self, call=lambda blocks, x: blocks(x)):
        super().__init__()
        self.stem = nn.Sequential(unit(3, 32, 3, nn.ReLU(inplace=True)), nn.MaxPool2d(3, 2, 1))
        self.blocks, self.call = nn.Sequential(Block(), Block()), call
        self.up = nn.ConvTranspose2d(32, 8, 2, 2)

    def forward(self, x):
        x = self.up(self.call(self.blocks, self.stem(x)))
        return x.view(len(x), -1) + 1


def signals():
    return nn.Sequential(
        nn.Conv1d(3, 32, 7, 2, 3, bias=False), nn.BatchNorm1d(32), nn.LeakyReLU(0.1),
        nn.Conv1d(32, 32, 5, padding="same"), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten(),
    )  # fmt: skip


@pytest.fixture(params=["fuse", "compile"])
def speed_up(request):
    torch.compiler.reset()
    if request.param == "fuse":
        return mlfast.fuse
    return lambda model: torch.compile(model, backend="mlfast")


def first_order(out, _):
    return out.sin().mean()


def second_order(out, x):
    return torch.autograd.grad(out.sin().sum(), x, create_graph=True)[0].square().mean()


def step(model, x, loss):
    """The output, the input's gradient, all other gradients as one, and the buffers."""
    x = x.detach().requires_grad_()
    out = model(x)
    loss(out, x).backward()
    found = [p.grad for p in model.parameters() if p.requires_grad]
    whole = [grad.full_tensor() if hasattr(grad, "full_tensor") else grad for grad in found]
    buffers = [buffer.to(out.dtype) for buffer in model.buffers()]
    return out, x.grad, torch.cat([grad.flatten() for grad in whole]), *buffers


def assert_trains_alike(
    model, prepare, shape=(4, 3, 32, 32), loss=first_order, dtype=torch.float64
):
    x, exact = torch.randn(shape), copy.deepcopy(model).double()
    fast = prepare(model.to(dtype))
    with launches() as names:
        actual = step(fast, x.to(dtype), loss)
    assert {"_normalise_share", "_sum_slopes"} <= set(names)
    assert_near(actual, step(exact, x.double(), loss), DEPTH_SLACK)
    return names


def test_images(speed_up, dtype):
    assert_trains_alike(Network(), speed_up, dtype=dtype)


def test_signals(speed_up):
    assert_trains_alike(signals(), speed_up, (4, 3, 600))


def test_frozen_norms_and_weights(speed_up):
    model = Network()
    model(torch.randn(4, 3, 8, 8))
    model.blocks[0].eval().requires_grad_(False)
    model.stem.eval()
    assert_trains_alike(model, speed_up)


def test_cumulative_average(speed_up):
    model = signals()
    model[1].momentum = None
    model(torch.randn(4, 3, 20))
    exact, x = copy.deepcopy(model).double(), torch.randn(4, 3, 600, dtype=torch.float64)
    actual = step(speed_up(model.double()), x, first_order)
    assert_near(actual, step(exact, x, first_order), DEPTH_SLACK)


def test_the_compiler_captures_a_fused_models_cumulative_average():
    torch.compiler.reset()
    model = signals().double()
    model[1].momentum = None
    fast = torch.compile(mlfast.fuse(copy.deepcopy(model)), backend="mlfast", fullgraph=True)
    for x in torch.randn(3, 4, 3, 600, dtype=torch.float64):
        with launches() as names:
            actual = step(fast, x, first_order)
        assert "_update" in names
        assert_near(actual, step(model, x, first_order), DEPTH_SLACK)


def test_double_backward(speed_up):
    model = nn.Sequential(unit(3, 32, 3, nn.SiLU()), Block())
    model[0][1] = nn.BatchNorm2d(32, track_running_stats=False)
    assert_trains_alike(model, speed_up, (4, 3, 16, 16), second_order)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(speed_up, is_reentrant):
    model = Network(lambda blocks, x: checkpoint(blocks[0], x, use_reentrant=is_reentrant))
    del model.blocks[1]
    assert_trains_alike(model, speed_up)


def test_checkpoint_draws_the_same_numbers_again():
    body = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Dropout(), nn.Conv2d(4, 4, 1))

    def model(x):
        return checkpoint(body, x, use_reentrant=False)

    x, gradients = torch.randn(2, 3, 4, 4), []
    for function in (torch.compile(model, backend="mlfast", fullgraph=True), model):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(function(x).sum(), list(body.parameters())))
    assert_near(*gradients)


class Residual(nn.Sequential):
    def forward(self, x):
        return F.relu(super().forward(x) + x)


def large_residual_network():
    blocks = (Residual(*unit(32, 32, 1, nn.Identity())) for _ in range(2))
    return nn.Sequential(unit(3, 32, 1, nn.ReLU6()), *blocks, nn.Conv2d(32, 2, 1))


def test_a_large_activation_is_made_again_and_not_kept():
    torch.compiler.reset()
    model = large_residual_network()
    names = assert_trains_alike(model, torch.compile(backend="mlfast"), (4, 3, 32, 32))
    assert names.count("_normalise_share") == 3 + 1


def test_a_weight_that_changes_before_the_backward_pass_is_refused():
    torch.compiler.reset()
    model = large_residual_network()
    out = torch.compile(model, backend="mlfast")(torch.randn(8, 3, 32, 32))
    with torch.no_grad():
        model[1][0].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_hooks_see_and_change_what_they_would(speed_up):
    model = Network()
    model.stem[0][1].register_forward_hook(lambda _, __, out: out.view(-1).cos().view(out.shape))
    model.blocks[0].body[0].register_forward_pre_hook(lambda _, inputs: inputs[0] / 2)
    model.up.register_full_backward_hook(lambda _, gradients, __: (gradients[0] * 3,))
    assert_trains_alike(model, speed_up)
