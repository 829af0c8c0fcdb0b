import collections
import copy
import gc
import math
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode
from torchvision.models.resnet import BasicBlock

import mlfast
from mlfast import freeze, fuse, fusion_report
from mlfast.graph import backend, lowering, segment, weights
from mlfast.models import CNN, transfer
from mlfast.nn.cloning import CAPTURE
from tests.accuracy import assert_identical, assert_near
from tests.backends import launches
from tests.nn.networks import Tricky, UNet, with_trained_norms


def test_folds_a_residual_block_and_packs_its_weights_once():
    model, x = with_trained_norms(BasicBlock(64, 64)).eval(), torch.randn(4, 64, 32, 32)
    x = x.to(memory_format=torch.channels_last)
    frozen = freeze(model)
    assert "nothing yet" in fusion_report(frozen)["conv1"]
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
        ("second_consumer", "a", "conv alone: its result is used more than once"),
        ("overlapping_pool", "a", "conv + ReLU"),
        ("data_dependent", "", "keeps its forward: torch.compile cannot follow it"),
        ("data_dependent", "a", "conv alone: its result is returned"),
        (
            "data_dependent",
            "b",
            "nothing yet: no captured graph has run it, so call the model first",
        ),
        ("writes_through_a_view", "a", "conv alone: its result is used more than once"),
    ],
)
def test_report(case, path, note):
    frozen = freeze(Tricky(case))
    frozen(torch.randn(1, 8, 8, 8))
    assert fusion_report(frozen)[path].split(" (")[0] == note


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


def test_output_layout_follows_each_input():
    model, x = nn.Conv2d(8, 8, 3), torch.randn(2, 8, 12, 12)
    frozen = freeze(model)
    for batch in (x.to(memory_format=torch.channels_last), x[:, :, 1:], x):
        assert frozen(batch).stride() == model(batch).stride()


def small():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Identity(), nn.ReLU(), nn.Conv2d(8, 4, 1)
    return with_trained_norms(nn.Sequential(*layers)).eval()


def images(side=8):
    return torch.randn(2, 3, side, side)


class Wrapped(nn.Module):
    """`small` under a forward of the test's, which takes the module and the input."""

    def __init__(self, forward, **attributes):
        super().__init__()
        self.body, self.run = small(), forward
        vars(self).update(attributes)

    def forward(self, x):
        return self.run(self, x)


def _remember(self, x):
    self.recent.frames.append(self.body(x).mean((2, 3)))
    return sum(self.recent.frames)


def _optional_head(self, x):
    total = 0
    total += self.body(x)
    return total if self.head is None else self.head(total)


def _without_head():
    model = Wrapped(_optional_head)
    model.add_module("head", None)
    return model


FORWARDS = {
    "removed layer": _without_head,
    "size in a dict": lambda: Wrapped(lambda s, x: s.body(x) / {8: 1, 9: 4}.get(x.shape[-1], 2)),
    "bounded deque": lambda: Wrapped(
        _remember, recent=types.SimpleNamespace(frames=collections.deque(maxlen=2))
    ),
    "own generator": lambda: Wrapped(
        lambda s, x: s.body(x) + torch.rand(1, generator=s.noise),
        noise=torch.Generator().manual_seed(3),
    ),
    "as_strided": lambda: Wrapped(lambda s, x: s.body(x).as_strided((5, 3), (7, 2), 1)),
    "strides": lambda: Wrapped(lambda s, x: (y := s.body(x)) * y.stride(1)),
    "noisy weight": lambda: Wrapped(
        lambda s, x: torch.conv2d(x, s.body[0].weight + torch.randn(8, 3, 3, 3))
    ),
    "changed shape": lambda: Wrapped(lambda s, x: s.body(x).transpose_(1, 2).unsqueeze_(0).relu()),
    "changed input": lambda: Wrapped(lambda s, x: s.body(x.relu_()) + s.body(x.mul_(2))),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_is_the_same_function_whatever_forward_does(name):
    torch.manual_seed(0)
    model = FORWARDS[name]()
    torch.manual_seed(0)
    frozen = freeze(FORWARDS[name]())
    for side in (8, 8, 9, 8):
        inputs, outputs = [x := images(side), x.clone()], []
        for network, x in zip((frozen, model), inputs, strict=True):
            torch.manual_seed(int(x.abs().sum()))
            with launches() as names, torch.no_grad():
                outputs.append(network(x))
            assert bool(names) == (network is frozen)
        assert_near(*outputs)
        assert_identical(*inputs)


def test_side_effects_happen_and_nested_settings_are_seen():
    def forward(self, x):
        self.log.last = self.body(x)
        return self.log.last / self.settings["softness"][0]

    frozen = freeze(Wrapped(forward, log=types.SimpleNamespace(), settings={"softness": [1.0]}))
    for softness in (1.0, 4.0, 0.5):
        frozen.settings["softness"][0] = softness
        assert_near(frozen(images()) * softness, frozen.log.last)
        assert type(frozen.log.last) is torch.Tensor


def _step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()


CHANGES = {
    "data": lambda model: model[0].weight.data.mul_(2),
    "statistics": lambda model: model[1].running_mean.data.add_(1),
    "fused optimiser": _step,
    "NumPy": lambda model: model[0].weight.detach().numpy().fill(0.5),
    "new data": lambda model: setattr(model[4].bias, "data", torch.ones(4)),
    "view of the data": lambda model: setattr(model[0].weight, "data", model[0].weight.data.mT),
    "new parameter": lambda model: setattr(model[4], "bias", nn.Parameter(torch.ones(4))),
    "layout in place": lambda model: model[0].weight.requires_grad_(False).transpose_(2, 3),
    "stride": lambda model: setattr(model[0], "stride", (2, 2)),
    "layer": lambda model: model.append(nn.Sigmoid()),
    "class": lambda model: setattr(model[3], "__class__", nn.SiLU),
    "training": lambda model: model[1].train(),
    "pruning": lambda model: prune.l1_unstructured(model[0], "weight", 0.5),
}


@pytest.mark.parametrize("name", CHANGES)
def test_every_change_is_seen(name):
    model, x = small(), images()
    frozen = freeze(model)
    before = frozen(x)
    for network in (frozen, model):
        CHANGES[name](network)
    assert_near(frozen(x), model(x))
    assert not torch.equal(frozen(x), before)


@pytest.mark.parametrize(
    "share", [lambda w: w.detach().numpy(), lambda w: torch.from_dlpack(w.detach())]
)
def test_writes_to_memory_that_was_shared_before_the_first_call_are_seen(share):
    model, x = small(), images()
    frozen = freeze(model)
    arrays = [share(network[0].weight) for network in (frozen, model)]
    frozen(x)
    for array in arrays:
        array[:] *= 2
    assert_near(frozen(x), model(x))


def test_graphs_share_packed_weights_and_further_sizes_need_none():
    frozen = freeze(parametrized := small())
    parametrizations.weight_norm(frozen[0]), parametrizations.weight_norm(parametrized[0])
    frozen.requires_grad_(False)
    frozen(images(40)[:1])
    with (
        mock.patch.object(weights.Pin, "__init__", side_effect=AssertionError),
        mock.patch.object(backend, "steps_of", wraps=backend.steps_of) as compiling,
    ):
        for side in (41, 200, 6, 90):  # across the sizes at which torch changes its own algorithm
            assert_near(frozen(x := images(side)[:1]), parametrized(x))
    assert compiling.call_count == 1  # one graph, and that in one segment


@pytest.mark.parametrize("first", [lambda model: model, fuse])
@pytest.mark.parametrize("rewrite", [freeze, fuse])
def test_parametrized_and_pruned_layers(first, rewrite):
    model, x = first(small()), images()
    parametrizations.weight_norm(model[0]), prune.l1_unstructured(model[4], "weight", 0.5)
    rewritten = rewrite(model)
    assert_near(rewritten(x), model(x))
    assert all(note.startswith("conv") for note in fusion_report(rewritten).values())
    nn.utils.parametrize.remove_parametrizations(rewritten[0], "weight")
    assert_near(rewritten(x), model(x))


def test_fuse_goes_on_sharing_buffers_after_a_cast():
    model = small()
    fused = fuse(model).double().train()
    fused(images().double() + 5)
    assert fused[1].running_mean is model[1].running_mean
    assert model.float()[1].running_var is fused[1].running_var


def test_many_models_of_one_class_are_all_captured():
    for filters in range(1, 27):
        frozen = freeze(nn.Conv1d(1, filters, 1))
        frozen(torch.ones(1, 1, 2))
        assert fusion_report(frozen) == {"": "conv alone: its result is returned"}


def test_bad_input_gets_torchs_error_and_spoils_nothing():
    frozen = freeze(small())
    with pytest.raises(RuntimeError, match="to have 3 channels, but got 5"):
        frozen(torch.randn(1, 5, 8, 8))
    frozen(images())
    assert fusion_report(frozen)["0"] == "conv + BatchNorm + ReLU"


@pytest.mark.parametrize(("module", "name"), [(backend, "steps_of"), (lowering, "lower")])
def test_a_failure_of_our_own_raises(module, name):
    with (
        mock.patch.object(module, name, side_effect=ZeroDivisionError("our bug")),
        pytest.raises(Exception, match="our bug"),
    ):
        freeze(small())(images())


def test_reference_back_end_runs_no_kernel_and_results_belong_to_the_caller():
    frozen, x = freeze(small()), images()
    first = frozen(x)
    kept = first.clone()
    frozen(-x)
    with mlfast.use_backend("reference"), launches() as names:
        assert_near(first, frozen(x))
    assert_identical(first, kept)
    assert not names


def test_transfer_model_fuses_fully():
    body = nn.Sequential(small(), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5))
    model, x = transfer(copy.deepcopy(body), 2).eval(), images()
    frozen = freeze(model)
    assert_near(frozen(x), model(x))
    assert [*fusion_report(frozen).values()][:2] == ["conv + BatchNorm + ReLU", "conv + ReLU"]


def test_tracers_and_counters_see_the_models_own_operations():
    model, x = small(), images()
    frozen, counts = freeze(model), []
    for network in (frozen, model):
        with FlopCounterMode(display=False) as counter:
            network(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        assert_near(torch.jit.trace(frozen, x)(-x), model(-x))


def test_hugging_face_resnet_fuses_fully():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(hidden_sizes=[32, 64], depths=[1, 2], embedding_size=8)
    model = with_trained_norms(transformers.ResNetForImageClassification(config)).eval()
    frozen, x = freeze(model), images(32)
    assert_near(frozen(pixel_values=x).logits, model(x).logits)
    notes = collections.Counter(fusion_report(frozen).values())
    assert notes == {
        "conv + BatchNorm + ReLU": 7,
        "conv + BatchNorm + add + ReLU": 3,
        "conv + BatchNorm": 2,
        "linear alone: its result is returned": 1,
    }


def test_a_dropped_model_frees_its_packed_weights():
    frozen = freeze(small())
    frozen(images())
    pins = list(map(weakref.ref, vars(frozen)[CAPTURE].weights._pins.values()))
    del frozen
    gc.collect(), gc.collect()  # the model, and then its graphs
    assert pins
    assert not any(pin() for pin in pins)


def test_a_shallow_copy_runs_its_own_layers():
    frozen, x = freeze(small()), images()
    expected = frozen(x)
    twin = copy.copy(frozen)
    vars(twin)["_modules"] = vars(frozen)["_modules"] | {"4": nn.Identity()}
    assert twin(x).shape[1] == 8
    assert_identical(frozen(x), expected)


def test_a_repeated_call_asks_no_weight_where_it_is():
    frozen, x = freeze(small()), images()
    frozen(x), frozen(x)
    with mock.patch.object(segment, "whereabouts", side_effect=AssertionError):
        frozen(x)
