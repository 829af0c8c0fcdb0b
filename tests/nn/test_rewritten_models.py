"""What `fuse` and `freeze` both promise: the same function, and still the user's model."""

import copy
import pickle
import random

import onnxruntime
import pytest
import torch
from torch import nn

from mlfast import freeze, fuse, fusion_report
from tests.accuracy import assert_identical, assert_near
from tests.backends import launches
from tests.nn.networks import ARCHITECTURES, TRICKS, Tricky, UNet, with_trained_norms

both = pytest.mark.parametrize("rewrite", [fuse, freeze])
QUICK = "ResNet-18", "SqueezeNet", "MobileNetV2"
DEPTH_SLACK = 1000  # a deep network amplifies rounding errors


def images(scale=1):
    return scale * torch.randn(2, 8, 12, 12)


def tricky(case="shared_relu"):
    return with_trained_norms(Tricky(case)).eval()


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in ARCHITECTURES]
)
def test_real_architectures(name):
    model = with_trained_norms(ARCHITECTURES[name]()).double()  # where no ReLU flips by rounding
    x = torch.randn(2, 3, 64, 64, dtype=torch.float64, requires_grad=True)

    def output_and_gradients(network):
        torch.manual_seed(0)
        out = network(x)
        gradients = torch.autograd.grad(out.sin().sum(), [x, *model.parameters()])
        return out, torch.cat([gradient.flatten() for gradient in gradients])

    with launches() as names:
        actual = output_and_gradients(fuse(model))
    assert names
    assert_near(actual, output_and_gradients(model), DEPTH_SLACK * 100)

    frozen, expected = freeze(model), model.eval()(x)
    assert_near(frozen(x.detach()), expected, DEPTH_SLACK)
    assert_near(*(torch.autograd.grad(y.sum(), x) for y in (frozen(x), expected)), DEPTH_SLACK)
    assert_near(frozen.float()(x.detach().float()), expected)
    assert not [
        note for note in fusion_report(frozen).values() if not note.startswith(("conv", "linear"))
    ]


@both
@pytest.mark.parametrize("case", TRICKS)
def test_forwards_that_mislead_a_tracer(rewrite, case):
    model = tricky(case)
    rewritten = rewrite(copy.deepcopy(model))

    def check(x):
        outputs = []
        for network in (rewritten, model):
            torch.manual_seed(int(x.numel() + x.sum()))
            random.seed(1)
            outputs.append(network(x))
        assert_near(*outputs)
        assert outputs[0].is_contiguous() == outputs[1].is_contiguous()

    check(images())
    check(images(10) + 5)
    check(torch.randn(1, 8, 9, 16))
    for network in (rewritten, model):
        network.scale, network.relu = 3.0, nn.Tanh()
    check(images())
    if rewrite is fuse:
        rewritten.train(), model.train()
        check(images())


@both
@pytest.mark.parametrize("when", ["before", "after"])
def test_hooks_fire_once_and_see_what_they_would(rewrite, when):
    model, seen = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.MaxPool2d(2)), []

    def watch(network):
        for module in (network[0], network[1], network):
            module.register_forward_hook(lambda _, __, out: seen.append(bool(out.min() < 0)))

    if when == "before":
        watch(model)
    rewritten = rewrite(model)
    if when == "after":
        rewritten(images())
        watch(rewritten)
    rewritten(images())
    assert seen == [True, False, False]


@both
def test_global_hooks_see_every_layer(rewrite):
    rewritten, seen = rewrite(tricky()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        rewritten(images())
    assert len(seen) == 8


@both
def test_argument_is_not_changed(rewrite):
    model = UNet()
    before = pickle.dumps([(type(m), list(vars(m)), m.training) for m in model.modules()])
    state = copy.deepcopy(model.state_dict())
    rewrite(model).eval()(torch.randn(1, 3, 8, 8))
    assert pickle.dumps([(type(m), list(vars(m)), m.training) for m in model.modules()]) == before
    assert_identical(model.state_dict(), state)


@both
def test_checkpoints_load_strictly_both_ways(rewrite):
    rewritten, other, x = rewrite(tricky("functional")), tricky("functional"), images()
    rewritten(x)
    rewritten.load_state_dict(other.state_dict())
    assert_near(rewritten(x), other(x))
    (fresh := tricky("functional")).load_state_dict(rewritten.state_dict())
    assert_identical(fresh(x), other(x))


@both
def test_copies_pickles_and_casts(rewrite):
    model, x = tricky(), images()
    rewritten, expected = rewrite(model), model(x)
    rewritten(x)
    for copied in (
        copy.deepcopy(rewritten),
        pickle.loads(pickle.dumps(rewritten)),
        rewrite(rewritten),
    ):
        assert isinstance(copied, Tricky)
        assert_near(copied(x), expected)
        assert fusion_report(copied) == fusion_report(rewritten)
    assert_near(expected, rewritten.double()(x.double()))


@both
def test_closure_over_self_follows_the_copy(rewrite):
    model, x = tricky("attribute"), images()
    model._attribute = lambda x: model.a(x) * model.scale
    rewritten = rewrite(model)
    rewritten.scale = 6.0
    assert_near(rewritten(x), 3 * model(x))


@both
def test_autocast_gives_eager_results(rewrite):
    model = with_trained_norms(
        nn.Sequential(nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8))
    ).eval()
    rewritten, x = rewrite(model), images()
    rewritten(x)
    with torch.autocast("cpu"):
        assert_identical(rewritten(x), model(x))


@both
def test_compiles_whole(rewrite):
    model, x = tricky("functional"), images()
    assert_near(torch.compile(rewrite(model), fullgraph=True, backend="aot_eager")(x), model(x))


@both
def test_onnx_export(rewrite):
    model, x = with_trained_norms(UNet()).eval(), torch.randn(4, 3, 64, 64)
    program = torch.onnx.export(rewrite(model), (x,), dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (out,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_near(torch.from_numpy(out), model(x))


@both
def test_only_modules_are_taken(rewrite):
    with pytest.raises(TypeError, match=r"model must be an nn\.Module, got function"):
        rewrite(lambda x: x)


@both
def test_compiled_and_lazy_models_are_refused(rewrite):
    with pytest.raises(TypeError, match=r"call torch\.compile after"):
        rewrite(torch.compile(tricky()))
    with pytest.raises(ValueError, match="0 is lazy: run the model once"):
        rewrite(nn.Sequential(nn.LazyConv2d(4, 3)))


CONVERTERS = [torch.fx.symbolic_trace]
if hasattr(torch.jit, "script"):  # torch 2.16 has none
    CONVERTERS.append(torch.jit.script)


@both
@pytest.mark.parametrize("convert", CONVERTERS)
def test_scripted_and_traced_submodules(rewrite, convert):
    block = convert(nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)))
    model, x = nn.Sequential(block, nn.Conv2d(8, 8, 3)), images()
    rewritten = copy.deepcopy(rewrite(model)).eval()
    assert block.training
    assert_near(rewritten(x), model.eval()(x))


@both
def test_input_gradient_respects_no_grad(rewrite):
    class Normalized(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x)
            with torch.no_grad():
                size = y.abs().mean()
            return y / size

    model, x = Normalized(8, 8, 3), images().requires_grad_()
    assert_near(*(torch.autograd.grad(m(x).square().sum(), x) for m in (rewrite(model), model)))
