import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.utils._pytree import tree_leaves

from mlfast.models import MLP, LogisticRegression
from tests.accuracy import assert_identical, assert_near
from tests.backends import launches, on_backend, thread_count
from tests.training.helpers import blobs, quiet

MODELS = {
    "softmax": lambda: LogisticRegression(31, 10),
    "binary": lambda: LogisticRegression(32, 1),
    "many classes": lambda: LogisticRegression(1, 97),
    "relu": lambda: MLP(300, (48, 49, 16), 3),
    "sigmoid": lambda: MLP(5, (100, 1, 7), 1, activation="sigmoid"),
    "tanh": lambda: MLP(7, (33, 5), 4, activation="tanh"),
    "wide input": lambda: MLP(6144, 3, 2),  # its last strip is all padding
    "wide inside": lambda: MLP(2, (799, 2), 770, activation="sigmoid"),
}
OPTIMIZERS = {
    "sgd": SGD,
    "momentum": functools.partial(SGD, momentum=0.8, weight_decay=0.1),
    "nesterov": functools.partial(SGD, momentum=0.8, nesterov=True),
    "adam": Adam,
    "adam with decay": functools.partial(Adam, betas=(0.5, 0.9), eps=1e-3, weight_decay=0.1),
    "adamw": functools.partial(AdamW, weight_decay=0.3),
}


def examples(model, rows):
    first, *_, last = model.parameters()
    return torch.randn(rows, first.shape[1]), torch.randint(max(len(last), 2), (rows,))


def trained(start, data, make_optimizer, sample_weight=None, **settings):
    """The metrics, the weights and the optimiser's state after each epoch."""
    torch.manual_seed(1)
    model, epochs = copy.deepcopy(start), []
    optimizer = make_optimizer(model.parameters(), lr=0.01)

    def note(history):
        state = [dict(sorted(s.items())) for s in optimizer.state.values() if s]
        metrics = torch.tensor([values[-1] for values in history.values()]).float()
        epochs.append(copy.deepcopy((metrics, model.state_dict(), state)))

    trainer = quiet(model, optimizer=optimizer, lr=0.01, callbacks=[note], epochs=3, **settings)
    trainer.fit(data, sample_weight=sample_weight)
    return epochs


@pytest.mark.kernel
@pytest.mark.parametrize(("rows", "batch_size"), [(9, None), (5, 1), (301, 131)])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("name", MODELS)
def test_fused_steps_are_autograds(name, optimizer, rows, batch_size):
    model = MODELS[name]().double()
    nn.init.normal_(next(model.parameters()), std=0.1)  # rounding would break ties among zeros
    run = functools.partial(
        trained, model, examples(model, rows), OPTIMIZERS[optimizer], batch_size=batch_size
    )
    with on_backend("reference"):
        expected = run()
    with on_backend("numba"):
        torch.testing.assert_close(run(), expected, rtol=1e-6, atol=1e-9)


@pytest.mark.kernel
@pytest.mark.parametrize("name", MODELS)
def test_float32_at_any_thread_count(name):
    model = MODELS[name]()
    run = functools.partial(
        trained, model, examples(model, 333), OPTIMIZERS["momentum"], batch_size=150
    )
    with on_backend("reference"):
        expected = run()
    with on_backend("numba"):
        with thread_count(1):
            alone = run()
        with thread_count(5):
            assert_identical(run(), alone)
    assert_near(tree_leaves(alone), tree_leaves(expected))


def test_saturated_logits_keep_their_loss():
    model, data = LogisticRegression(1, 2), (torch.tensor([[1.0], [1.0]]), torch.arange(2))
    model.weight.data[0] = 1000
    with on_backend("numba"):
        assert quiet(model, epochs=1).fit(data) == {"loss": [500], "accuracy": [0.5]}


def test_autograd_takes_over_where_the_fused_steps_left_off():
    model, data = MLP(4, 5, 3).double(), blobs()
    mixed = copy.deepcopy(model)
    for candidate, backend in ((model, "reference"), (mixed, None)):

        def watch(_, candidate=candidate):
            candidate.register_forward_hook(lambda *_: None)

        torch.manual_seed(1)
        with on_backend(backend) if backend else launches() as kernels:
            quiet(candidate, callbacks=[watch]).fit(data)
    assert kernels == ["_take_steps"]
    assert_near(mixed.parameters(), model.parameters())


class Doubled(MLP):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked_optimizer(parameters, lr):
    optimizer = SGD(parameters, lr)
    optimizer.register_step_pre_hook(lambda *_: None)
    return optimizer


CHANGES = {
    "forward hook": lambda m: m.layers[1].register_forward_hook(lambda *_: None),
    "gradient hook": lambda m: m.layers[0].bias.register_hook(torch.neg),
    "frozen": lambda m: m.layers[0].bias.requires_grad_(False),
    "dropout": lambda m: m.layers.insert(1, nn.Dropout()),
    "other activation": lambda m: m.layers.__setitem__(3, nn.Sigmoid()),
    "no bias": lambda m: setattr(m.layers[0], "bias", None),
    "tied": lambda m: setattr(m.layers[0], "weight", m.layers[2].weight),
    "parametrized": lambda m: nn.utils.parametrizations.weight_norm(m.layers[0]),
    "subclass": lambda m: setattr(m, "__class__", Doubled),
    "loss": lambda _: {"loss": nn.CrossEntropyLoss(label_smoothing=0.1)},
    "dampening": lambda _: {"optimizer": functools.partial(SGD, momentum=0.5, dampening=0.5)},
    "step callback": lambda _: {"step_callbacks": [print]},
    "amsgrad": lambda _: {"optimizer": functools.partial(Adam, amsgrad=True)},
    "some parameters": lambda _: {"optimizer": lambda parameters, lr: SGD(parameters[2:], lr)},
    "optimizer hook": lambda _: {"optimizer": hooked_optimizer},
    "mixed precision": lambda _: {"mixed_precision": torch.bfloat16},
}


@pytest.mark.parametrize("change", [None, *CHANGES])
def test_steps_are_fused_only_where_nothing_would_differ(change):
    model = MLP(4, (4, 4), 3)
    settings = change and CHANGES[change](model)
    with launches() as kernels:
        quiet(model, epochs=1, **settings if isinstance(settings, dict) else {}).fit(blobs())
    assert bool(kernels) == (change is None)


def test_a_wrapper_does_not_get_its_models_steps():
    wrapper = nn.Sequential(nn.Tanh(), LogisticRegression(4, 3))
    wrapper.fused_steps = wrapper[1].fused_steps  # as one that passes on attributes would have it
    with launches() as kernels:
        quiet(wrapper).fit(blobs())
    assert not kernels


def test_labels_that_change_during_the_run_are_checked_again():
    x, y = blobs()
    with pytest.raises(ValueError, match="labels below 3"):
        quiet(MLP(4, 5, 3), callbacks=[lambda _: y.fill_(10**9)]).fit((x, y))


def test_inputs_are_flattened_in_their_own_order():
    images, y = torch.rand(50, 3, 2, 2), torch.arange(50) % 2
    model = LogisticRegression(12, 2)
    forms = (
        images.flatten(1),
        images.to(memory_format=torch.channels_last),
        images.flatten(1).T.contiguous().T,
    )
    first, *others = (trained(model, (x, y), SGD) for x in forms)
    for other in others:
        assert_identical(other, first)
    with pytest.raises(ValueError, match=r"12 values in each row, got \(\d+, 3, 2\)"):
        quiet(model).fit((images[..., 0], y))


def test_sparse_input():
    model, x = MLP(6, 5, 3), torch.randn(4, 6).relu()
    assert_near(model(x.to_sparse()), model(x))


def test_weights_as_images():
    assert len(LogisticRegression(12, 5).plot_weights((3, 4)).axes) == 5


@pytest.mark.kernel
@pytest.mark.parametrize("loss", [None, "mse"])
@pytest.mark.parametrize("optimizer", ["nesterov", "adam with decay"])
@pytest.mark.parametrize("name", MODELS)
def test_clipping_weights_and_accumulation_stay_fused(name, optimizer, loss):
    model = MODELS[name]().double()
    nn.init.normal_(next(model.parameters()), std=0.1)
    x, y = examples(model, 61)
    y = torch.randn_like(model(x.double())) if loss else y
    settings = {"loss": loss, "clip_norm": 0.3, "accumulate": 2, "batch_size": 13}
    run = functools.partial(trained, model, (x, y), OPTIMIZERS[optimizer], **settings)
    with on_backend("reference"):
        expected = run(sample_weight=torch.arange(61) % 3)
    with on_backend("numba"):
        with thread_count(1):
            found = run(sample_weight=torch.arange(61) % 3)
        with thread_count(3):
            assert_identical(run(sample_weight=torch.arange(61) % 3), found)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-9)


@pytest.mark.kernel
@pytest.mark.parametrize("activation", ["relu", "sigmoid", "tanh"])
def test_fused_dropout_follows_the_gradient_of_its_own_mask(activation):
    model = MLP(3, 1000, 2, activation=activation, dropout=0.3).double()
    first, act, _, last = model.layers
    first.bias.data += 9 * (activation == "relu")  # so that only dropout turns units off
    x, y, masks = torch.rand(1, 3).double(), torch.tensor([1]), []
    for _ in range(2):
        after = copy.deepcopy(model)
        with on_backend("numba"):
            quiet(after, optimizer="sgd", epochs=1, loss="mse").fit((x, F.one_hot(y)))
        masks.append((after.layers[3].weight != last.weight)[0])
        loss = F.mse_loss(last(act(first(x)) * masks[-1] / 0.7), F.one_hot(y).double())
        gradients = torch.autograd.grad(loss, [*model.parameters()])
        expected = [p - 0.1 * g for p, g in zip(model.parameters(), gradients, strict=True)]
        assert_near(after.parameters(), expected)
    assert torch.stack(masks).double().mean() == pytest.approx(0.7, abs=0.04)
    assert (masks[0] & masks[1]).double().mean() == pytest.approx(0.49, abs=0.06)


def test_each_row_step_and_layer_has_its_own_dropout():
    """Through two linear layers, a row's output counts the units that both have kept."""
    model = MLP(1, (64, 64), 1, dropout=0.5)
    for layer, weight in zip(model.layers[::3], (1, torch.eye(64), 1 / 64), strict=True):
        layer.weight.data[:], layer.bias.data[:] = weight, 0
    data = torch.ones(4000, 1), torch.ones(4000)
    for batch_size in (1, 4000):
        with on_backend("numba"):
            history = quiet(model, lr=0, loss="mse", batch_size=batch_size).fit(data)
        assert history["loss"] == pytest.approx([3 / 64] * 5, rel=0.1)
