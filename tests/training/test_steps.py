"""Clipping, accumulation, row weights and step callbacks."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader, StackDataset

from mlfast import EarlyStopping
from mlfast.models import MLP
from tests.accuracy import assert_identical, assert_near
from tests.training.helpers import blobs, quiet

WEIGHTS = torch.arange(150) % 4
BY_CLASS = torch.tensor([1, 2, 5.0], dtype=torch.float64)


def trained(start, data, sample_weight=None, **settings):
    torch.manual_seed(1)
    model = copy.deepcopy(start)
    history = quiet(model, optimizer="sgd", **settings).fit(data, sample_weight=sample_weight)
    return model.state_dict(), {name: torch.tensor(values) for name, values in history.items()}


@pytest.mark.parametrize("sparse", [False, True])
def test_clipping_is_torchs(sparse):
    model, (x, y) = nn.EmbeddingBag(9, 3, sparse=sparse), (torch.randint(9, (150, 2)), blobs()[1])
    found = trained(model, (x, y), clip_norm=0.01, batch_size=None, epochs=1)[0]
    model.sparse = False
    F.cross_entropy(model(x), y).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.02
    assert_near(found["weight"], model.weight - 0.1 * model.weight.grad)


def test_clipping_sees_the_gradient_without_loss_scaling():
    model = nn.Linear(4, 3)
    after = trained(model, blobs(), clip_norm=0.1, mixed_precision=torch.float16, batch_size=None)
    moved = torch.cat([(after[0][name] - p).flatten() for name, p in model.state_dict().items()])
    assert 0.015 < moved.norm() <= 5 * 0.1 * 0.1


@pytest.mark.parametrize(
    "loss",
    [
        None,
        nn.CrossEntropyLoss(BY_CLASS, ignore_index=0),
        lambda out, y: F.cross_entropy(out, y),  # noqa: PLW0108
        functools.partial(F.cross_entropy, reduction="sum"),
    ],
)
@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_accumulated_batches_are_one_large_batch(loss, weights):
    model = nn.Linear(4, 3).double()
    run = functools.partial(trained, model, blobs(), weights, loss=loss, clip_norm=0.5)
    torch.testing.assert_close(run(batch_size=14, accumulate=3), run(batch_size=42))


def test_a_scheduler_of_batches_counts_steps():
    model = nn.Linear(4, 3)
    optimizer, halving = torch.optim.SGD(model.parameters(), 0.1), lambda o: ExponentialLR(o, 0.5)
    settings = {"scheduler": halving, "schedule_every": "batch", "accumulate": 2, "epochs": 1}
    quiet(model, optimizer=optimizer, **settings).fit(blobs())
    assert optimizer.param_groups[0]["lr"] == 0.1 / 2**3


@pytest.mark.parametrize("form", [lambda *pair: pair, StackDataset])
@pytest.mark.parametrize(
    ("loss", "outputs"),
    [
        (None, 3),
        (nn.CrossEntropyLoss(label_smoothing=0.1), 3),
        ("mse", 1),
        ("mae", 1),
        (nn.HuberLoss(), 1),
        (lambda out, y: (out[:, 0] - y).abs().mean(), 1),
    ],
)
def test_a_weight_counts_as_copies_of_the_row(form, loss, outputs):
    model, data = nn.Linear(4, outputs).double(), blobs()
    copies = [column.repeat_interleave(WEIGHTS, 0) for column in data]
    run = functools.partial(trained, model, loss=loss, batch_size=None)
    torch.testing.assert_close(run(form(*data), 1e6 * WEIGHTS), run(form(*copies)))


@pytest.mark.parametrize("shuffled", [False, True])
def test_weights_follow_their_rows(shuffled):
    (x, y), is_true = blobs(), torch.arange(150) % 5 < 2
    lies = x, y.where(is_true, (y + 1) % 3)
    data = DataLoader(StackDataset(*lies), 16, shuffle=True) if shuffled else lies
    trainer = quiet(nn.Linear(4, 3), early_stopping=None if shuffled else EarlyStopping())
    history = trainer.fit(data, sample_weight=is_true)
    assert history.get("val_accuracy", history["accuracy"])[-1] > 0.8
    assert trainer.evaluate((x, y))["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("settings", "weights", "message"),
    [
        ({"clip_norm": 0}, None, "clip_norm must be"),
        ({"clip_norm": float("nan")}, None, "clip_norm must be"),
        ({"clip_norm": 1, "optimizer": torch.optim.LBFGS}, None, "mislead"),
        ({"accumulate": 0}, None, "accumulate must be"),
        ({"step_callbacks": print}, None, "step_callbacks must be"),
        ({"metrics": ["r2"]}, None, "measures a regression"),
        ({"metrics": ["f1"], "loss": "mse"}, None, "measures a classifier"),
        ({"early_stopping": EarlyStopping(monitor="val_x", mode="min")}, None, "monitor must be"),
        ({}, WEIGHTS[1:], r"shape \(150,\)"),
        ({}, WEIGHTS - 1, "not negative"),
        ({}, WEIGHTS / 0, "finite"),
        ({"loss": lambda out, y: F.cross_entropy(out, y) * out.std()}, WEIGHTS, "mean of each"),
    ],
)
def test_bad_arguments_change_no_weight(settings, weights, message):
    model = nn.Linear(4, 3)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        quiet(model, **settings).fit(blobs(), sample_weight=weights)
    assert_identical(model.state_dict(), before)


def test_a_step_callback_sees_every_step_and_its_gradient():
    model, seen = MLP(4, 5, 3), []

    def note(step):
        seen.append((*step, model.layers[0].weight.grad.norm()))

    history = quiet(model, step_callbacks=[note], epochs=2, batch_size=25, accumulate=2).fit(
        blobs()
    )
    numbers, epochs, losses, norms = zip(*seen, strict=True)
    assert (numbers, epochs) == ((1, 2, 3, 4, 5, 6), (0, 0, 0, 1, 1, 1))
    assert sum(losses[3:]) / 3 == pytest.approx(history["loss"][1])
    assert min(norms) > 0


@pytest.mark.parametrize("is_fused", [True, False])
def test_all_of_them_resume_exactly(is_fused, tmp_path):
    start, data, numbers = MLP(4, 16, 3, dropout=0.2), blobs(), []
    settings = {"clip_norm": 0.3, "accumulate": 2, "sample_weight": WEIGHTS}
    settings |= {} if is_fused else {"step_callbacks": [lambda step: numbers.append(step.number)]}
    run = functools.partial(trained, start, data, **settings, checkpoint=tmp_path / "run")
    cut = {"epochs": 2} if is_fused else {"step_callbacks": [lambda step: step.number == 8]}
    assert len(run(**cut)[1]["loss"]) == 2
    assert_identical(run(), run(checkpoint=None))
    assert numbers[:9] == ([] if is_fused else list(range(7, 16)))
    for other in ({"clip_norm": 1}, {"accumulate": 3}, {"sample_weight": 3 - WEIGHTS}):
        with pytest.raises(ValueError, match="checkpoint of another run"):
            run(**other)


def test_compiled_steps_are_the_same_steps():
    block = nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU()
    model = nn.Sequential(*block, nn.Flatten(), nn.Linear(144, 3))
    compiled = []
    model[-1].register_forward_hook(lambda *_: compiled.append(torch.compiler.is_compiling()))
    run = functools.partial(trained, model, (torch.randn(32, 1, 8, 8), blobs(32)[1]), epochs=1)
    torch.testing.assert_close(run(compile=True), run(), atol=1e-4, rtol=1e-4)
    assert any(compiled)
