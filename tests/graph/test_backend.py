"""`torch.compile(model, backend="mlfast")`."""

import copy

import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

import mlfast
from mlfast import fusion_report
from tests.accuracy import assert_near
from tests.backends import launches, run_python
from tests.nn.networks import TRICKS, Tricky, with_trained_norms

BLOCK_NOTES = {"conv1": "conv + BatchNorm + ReLU", "conv2": "conv + BatchNorm + add + ReLU"}


@pytest.fixture(autouse=True)
def _no_graphs():
    torch.compiler.reset()


def test_is_found_by_name_without_an_import():
    program = """
import torch
model = torch.compile(torch.nn.Conv2d(2, 3, 1), backend="mlfast", options={"precision": "highest"})
print(model(torch.ones(1, 2, 4, 4)).shape[1])
"""
    assert run_python("-c", program) == "3\n"


def test_unknown_options_are_refused():
    with pytest.raises(Exception, match="the only option"):
        torch.compile(nn.Conv2d(2, 3, 1), backend="mlfast", options={"fast": 1})(
            torch.ones(2, 4, 4)
        )


def test_inference_sees_every_write_and_each_model_has_its_report():
    x = torch.randn(2, 16, 12, 12)
    for _ in range(2):  # the second model takes the first one's graph
        model = with_trained_norms(BasicBlock(16, 16)).eval()
        compiled = torch.compile(model, backend="mlfast")
        with torch.no_grad(), launches() as names:
            for _ in range(2):
                assert_near(compiled(x), model(x))
                model.conv1.weight.data.mul_(2), model.bn2.running_var.data.add_(1)
        assert "_compose" in names
        assert fusion_report(compiled) == BLOCK_NOTES


@pytest.mark.parametrize("rewrite", [copy.copy, mlfast.fuse])
def test_training_gives_eagers_gradients_and_statistics(rewrite):
    model, x = BasicBlock(64, 64).double(), torch.randn(4, 64, 16, 16, dtype=torch.float64)
    twin, results = copy.deepcopy(model), []
    compiled = torch.compile(rewrite(twin), backend="mlfast", fullgraph=True)
    with launches() as names:
        for network, own in ((compiled, twin), (model, model)):
            out = network(x)
            gradients = torch.autograd.grad(out.view(4, -1).sin().sum(), [*own.parameters()])
            results.append([out, *gradients, *(buffer.double() for buffer in own.buffers())])
    assert names
    assert_near(*results, 10)
    assert fusion_report(compiled) == BLOCK_NOTES


@pytest.mark.parametrize("case", [case for case in TRICKS if "random" not in case])
def test_everyday_python_in_training(case):
    model, x = with_trained_norms(Tricky(case)), torch.randn(2, 8, 6, 6, requires_grad=True)
    outputs = [m(x) for m in (torch.compile(copy.deepcopy(model), backend="mlfast"), model)]
    assert_near(*outputs)
    if case not in ("input_changed_in_between", "accumulates_into_a_constant"):  # eager has none
        assert_near(*(torch.autograd.grad(out.sin().sum(), x) for out in outputs))


def test_autocast_gives_eagers_dtype():
    model, x = with_trained_norms(BasicBlock(8, 8)).eval(), torch.randn(2, 8, 6, 6)
    with torch.autocast("cpu"), torch.no_grad():
        out, expected = torch.compile(model, backend="mlfast")(x), model(x)
    assert out.dtype == expected.dtype
    assert_near(out.bfloat16(), expected)
