"""Each kind of step on a tape: both passes run on our kernels, and give eager's gradients."""

import copy
import gc
import math
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torchvision.ops import stochastic_depth

import mlfast
from mlfast.graph.segment import Segment
from mlfast.graph.tape import spare
from tests.accuracy import assert_identical, assert_near
from tests.backends import launches, thread_count
from tests.graph.test_steps import FORWARDS, C, Layers
from tests.guard_pages import guard_pages

SLACK = 4  # both passes' errors add up
RECORDED = FORWARDS | {
    "stochastic depth": lambda m, x: m.a(stochastic_depth(m.b(x), 0.5, "row") + x),
    "norms of a dense block": lambda m, x: (
        F.batch_norm(
            torch.cat([y := m.a(x), z := m.b(m.norm(y).relu())], 1), None, None, training=True
        ),
        F.batch_norm(torch.cat([y, z, m.a(z)], 1), None, None, training=True).relu(),
    ),
    "pooled with a residual": lambda m, x: F.max_pool2d((m.a(x) + m.b(x)).relu(), 2),
    "norm of a transposed map": lambda m, x: m.norm(
        m.a(x.contiguous(memory_format=torch.channels_last)).transpose(2, 3)
    ),
    "sliced": lambda m, x: m.a(x)[1:, :, ::2].relu() + 1,
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def both_passes(model, x, used=slice(None)):
    """The outputs, the gradients that are not None, and the buffers."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    outputs = tree_leaves(model(x))
    loss = sum(out.sin().sum() for out in outputs[used])
    d_input, *others = torch.autograd.grad(loss, [x, *model.parameters()], allow_unused=True)
    found = torch.cat([gradient.flatten() for gradient in others if gradient is not None])
    return *outputs, d_input, found, *(buffer.to(x.dtype).clone() for buffer in model.buffers())


def compiled(model):
    return torch.compile(copy.deepcopy(model), backend="mlfast", fullgraph=True)


def recorded_only():
    return mock.patch.object(Segment, "_call_ops", side_effect=AssertionError)


@pytest.mark.parametrize("name", RECORDED)
def test_matches_eager(name):
    model, x = Layers(RECORDED[name]), torch.randn(3, C, 9, 11)
    fast = compiled(model)
    with recorded_only(), launches() as names:
        with guard_pages(at_end=True):
            actual = both_passes(fast, x)
        with thread_count(3):
            fast.load_state_dict({f"_orig_mod.{k}": v for k, v in model.state_dict().items()})
            assert_identical(both_passes(fast, x), actual)
    assert names
    assert_near(actual, both_passes(model, x), SLACK)


@pytest.mark.kernel
@pytest.mark.parametrize("kind", ["max", "average", "bilinear", "layer norm"])
def test_gradients_of_pooling_and_layer_norm(kind):
    def forward(m, x):
        y = F.conv2d(x, torch.ones(C, 1, 1, 1), groups=C)
        return {
            "max": lambda: F.max_pool2d(y * m.scale.abs(), 3, 2, 1),
            "average": lambda: F.avg_pool2d(y * m.scale, 3, 2, 1),
            "bilinear": lambda: F.interpolate(y * m.scale, (9, 4), mode="bilinear"),
            "layer norm": lambda: m.layer_norm(y.permute(0, 2, 3, 1)),
        }[kind]()

    model, x = Layers(forward), torch.randn(2, C, 6, 7).round()  # with many ties
    with recorded_only():
        actual = both_passes(compiled(model), x)
    assert_near(actual, both_passes(model, x), SLACK)


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_pools_gradient_goes_where_torch_sends_it(value):
    weight, x = torch.ones(C, 1, 1, 1), torch.randn(1, C, 20, 20)
    x[0, :3, :4, :4] = value

    def pools(x):
        y = F.conv2d(x, weight, groups=C)
        return F.max_pool2d(y, 3, 2).sum() + F.adaptive_max_pool2d(y, 1).sum()

    functions = torch.compile(pools, backend="mlfast"), pools
    assert_identical(*(torch.autograd.grad(f(x.requires_grad_()), x) for f in functions))


def test_parameters_of_an_unused_output_get_no_gradient():
    model, x = Layers(lambda m, x: (m.a(x), m.b(x))), torch.randn(2, C, 4, 4)
    fast = compiled(model)
    for used in (slice(1), slice(1, 2), slice(None)):
        assert_near(both_passes(fast, x, used), both_passes(model, x, used), SLACK)


def test_graphs_may_be_kept_overlap_and_have_their_outputs_changed():
    model = Layers(lambda m, x: m.a(m.norm(m.b(x)).relu()).relu())
    inputs, gradients = torch.randn(2, 4, C, 64, 64), []
    for network in (compiled(model), model):
        outputs = [network(x) for x in inputs]
        if network is not model:  # which would refuse it
            outputs = [out.mul_(2) / 2 for out in outputs]
        losses = [out.square().mean() for out in outputs]
        for loss in (*losses, losses[0]):
            loss.backward(retain_graph=True)
        gradients.append([network.a.weight.grad, network.b.weight.grad])
    assert_near(*gradients, 100)  # a few ReLUs may flip


def test_a_loss_that_is_kept_does_not_keep_the_batch():
    model = mlfast.fuse(nn.Sequential(nn.Conv2d(C, C, 1), nn.BatchNorm2d(C)))
    x = torch.randn(4, C, 8, 8)  # which the tape copies, and so does not save
    loss, batch = model(x).sum(), weakref.ref(x)
    del x
    loss.backward()
    assert batch() is None


def test_batched_gradients():
    model, x = Layers(RECORDED["norm, add, ReLU"]), torch.randn(2, C, 3, 3, requires_grad=True)
    seeds = torch.randn(4, *x.shape)
    networks = compiled(model), model
    assert_near(
        *(torch.autograd.grad(m(x), x, seeds, is_grads_batched=True) for m in networks), SLACK
    )
    assert_near(networks[0].norm.running_var, model.norm.running_var)


def test_a_step_without_a_kernel_for_its_gradient_runs_in_ops():
    model, x = Layers(lambda m, x: m.a(x) / m.scale.exp()), torch.randn(2, C, 4, 4)
    assert_near(both_passes(compiled(model), x), both_passes(model, x), SLACK)


def test_a_tuple_from_torch_is_read_on_each_call():
    model = Layers(lambda m, x: m.a(torch.var_mean(x, 0, keepdim=True)[1])).requires_grad_(False)
    fast = compiled(model)
    for x in torch.randn(2, 3, C, 4, 4):
        assert_near(fast(x), model(x))


def test_memory_is_reused_and_goes_with_the_model():
    model = mlfast.fuse(nn.Sequential(nn.Conv2d(3, 32, 1), nn.BatchNorm2d(32), nn.ReLU()))
    x, blocks = torch.randn(4, 3, 64, 64), set()
    for _ in range(3):
        out = model(x)
        blocks.add(out.grad_fn.saved_tensors[0].data_ptr())
        out.sum().backward()
    assert len(blocks) == 1
    gc.collect()
    owners = len(spare._spares)
    del model, out
    gc.collect()
    assert len(spare._spares) == owners - 1


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("channels", "kernel", "groups"), [(40, 1, 1), (40, 3, 40), (40, 3, 1), (3, 3, 1)]
)
def test_the_epilogue_measures_data_far_from_0_on_any_threads(channels, kernel, groups):
    conv = nn.Conv2d(channels, 40, kernel, groups=groups)
    nn.init.constant_(conv.bias, 1000)
    nn.init.zeros_(conv.weight[0])
    model = mlfast.fuse(nn.Sequential(conv, nn.BatchNorm2d(40, momentum=1.0)))
    x = torch.randn(2, channels, 47, 66).to(memory_format=torch.channels_last)
    with launches() as names:
        out = model(x)
    assert "_sum_deviations" not in names
    with thread_count(3):
        assert_identical(model(x), out)
    exact = conv.double()(x.double()).detach()
    assert_near(model[1].running_mean.float(), exact.mean((0, 2, 3)))
    assert_near(model[1].running_var.float(), exact.var((0, 2, 3)))
    assert not out[:, 0].any()
