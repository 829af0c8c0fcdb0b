"""Losses and metrics of any origin get their targets in the shape and dtype that they need."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as stock
from torch import nn
from torch.distributions import Normal
from torch.utils.data import DataLoader

from tests.accuracy import assert_identical, assert_near
from tests.training.helpers import blobs, quiet

pytestmark = pytest.mark.filterwarnings("error")


def squared(outputs, y):
    return (outputs.flatten() - y.flatten()).square().mean()


def fitted(start, data, loss):
    trainer = quiet(copy.deepcopy(start), loss=loss, optimizer="sgd", lr=0.01, batch_size=None)
    return trainer.fit(data, data), trainer.model.state_dict()


SQUARED_ERRORS = {
    "named": "mse",
    "module": nn.MSELoss(),
    "function": F.mse_loss,
    "written out": lambda out, y: (out - y).square().mean(),
    "flattens its outputs": lambda out, y: (out.flatten() - y).square().mean(),
}


@pytest.mark.parametrize("loss", SQUARED_ERRORS)
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("y_shape", [(40,), (40, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint8])
def test_each_output_meets_its_own_target(loss, is_flat, y_shape, dtype):
    x, y = torch.randn(40, 3), torch.randint(9, y_shape)
    model = nn.Sequential(nn.Linear(3, 1), nn.Flatten(0) if is_flat else nn.Identity())
    torch.testing.assert_close(
        fitted(model, (x, y.to(dtype)), SQUARED_ERRORS[loss]),
        fitted(model, (x, y.float()), squared),
    )


def test_masks_without_a_channel():
    data, model = (torch.randn(7, 1, 7, 7), torch.randn(7, 7, 7)), nn.Conv2d(1, 1, 1)
    torch.testing.assert_close(
        fitted(model, data, SQUARED_ERRORS["written out"]), fitted(model, data, squared)
    )


@pytest.mark.parametrize(
    ("width", "loss"),
    [
        (1, lambda out, y: F.softplus((out.T - out) * (y[:, None] - y).sign()).mean()),  # ranking
        (1, lambda out, y: (out[:, 0] - (out.T.exp() * (y >= y[:, None])).sum(1).log()).mean()),
        (1, lambda out, y: (out - y.flatten()[None]).abs().mean() - (out - out[:, 0]).abs().mean()),
        (1, lambda out, y: out[y.flatten() > 0].sum() + (y.flatten() @ out).sum()),
        (3, lambda out, y: ((out - y[:, None]) * torch.arange(3)).relu().mean()),
        (2, lambda out, y: ((out[:, 0] - y) ** 2 * (-out[:, 1]).exp() + out[:, 1]).mean()),
    ],
)
@pytest.mark.parametrize("y_shape", [(20,), (20, 1)])
def test_broadcasting_that_is_meant_stays(width, loss, y_shape):
    out, y = torch.randn(20, width), torch.randn(20)
    found = quiet(nn.Identity(), loss=loss).evaluate((out, y.view(y_shape)))["loss"]
    assert found == pytest.approx(loss(out, y).item())


@pytest.mark.parametrize(
    ("width", "y", "loss", "message"),
    [
        (3, torch.randn(32, 1), nn.L1Loss(), "y must have the outputs' shape"),
        (32, torch.arange(32), nn.MSELoss(), "y must have the outputs' shape"),
        (3, torch.randn(32), "mse", "y must have shape"),
        (
            1,
            torch.randn(32),
            lambda out, y: (out - y).abs().mean() + 3 * (out[:, 0] - y).abs().mean(),
            "broadcasts shape",
        ),
        (1, torch.randn(32), lambda out, y: (out - y.squeeze()).square().mean(), "broadcasts"),
        (1, torch.randn(32, 1), lambda out, y: (out - y.flatten().to(out)).norm(), "broadcasts"),
        (1, torch.randn(32), lambda out, y: torch.dist(out[:, 0], y.view(-1, 1)), "broadcasts"),
        (
            1,
            torch.randn(32),
            lambda out, y: squared(out, y) + (out * (y.flatten() > 0)).mean(),
            "broadcasts",
        ),
        (
            2,
            torch.randn(32),
            lambda out, y: -Normal(out[:, :1], out[:, 1:].exp()).log_prob(y.flatten()).mean(),
            "broadcasts",
        ),
        (1, torch.arange(32) % 2, nn.CrossEntropyLoss(), "a logit for each class"),
        (1, torch.rand(32, 1), partial(F.cross_entropy), "a logit for each class"),
        (1, torch.randn(32, 1), lambda out, y: out - y, "one number for a batch"),
    ],
)
def test_what_cannot_be_aligned_is_refused(width, y, loss, message):
    model = nn.Linear(2, width)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        quiet(model, loss=loss).fit((torch.randn(32, 2), y))
    assert_identical(model.state_dict(), before)


def written_into_zeros(values):
    copy = torch.zeros(len(values))
    copy[:] = values
    return copy


@pytest.mark.parametrize(
    "difference",
    [
        lambda out, y: out[y > 0] - y[y > 0],
        lambda out, y: out[1:] - y[1:],
        lambda out, y: out - torch.from_numpy(y.numpy()),
        lambda out, y: out - out.new_tensor(y.tolist()),
        lambda out, y: out - written_into_zeros(y),
    ],
)
def test_broadcasting_is_refused_after_a_selection_or_a_copy(difference):
    trainer = quiet(nn.Linear(2, 1), loss=lambda out, y: difference(out, y.flatten()).abs().mean())
    with pytest.raises(ValueError, match="broadcasts shape"):
        trainer.fit((torch.randn(32, 2), torch.randn(32)))


@pytest.mark.parametrize("rows_at_first", [1, 8])
@pytest.mark.parametrize(
    ("wrap", "loss"),
    [
        (lambda out: out[:, 0], lambda out, y: (out - y[:, None]).abs().mean()),
        (lambda out: (out, out.exp()), lambda out, y: F.gaussian_nll_loss(out[0], y, out[1])),
        (lambda out: {"mean": out}, lambda out, y: (out["mean"] - y).abs().mean()),
    ],
)
def test_broadcasting_is_refused_whatever_the_outputs(wrap, loss, rows_at_first):
    model = nn.Linear(2, 1)
    model.register_forward_hook(lambda _, __, out: wrap(out))
    batches = [(torch.randn(rows, 2), torch.randn(rows)) for rows in (rows_at_first, 8)]
    with pytest.raises(ValueError, match=r"broadcasts shape \(n, 1\) against \(n,\)"):
        quiet(model, loss=loss).fit(DataLoader(batches, batch_size=None))


def test_a_metric_that_broadcasts_in_numpy_is_refused():
    metrics = {"mae": lambda out, y: np.abs(out.numpy() - y.numpy().ravel()).mean()}
    with pytest.raises(ValueError, match="broadcasts shape"):
        quiet(nn.Identity(), loss="mse").evaluate((torch.randn(9, 1), torch.randn(9)), metrics)


@pytest.mark.parametrize(
    "metric",
    [
        lambda out, y: (out - y).abs().mean(),
        lambda out, y: np.abs(out.numpy() - y.numpy()).mean(),
        lambda out, y: ((out - out.mean()) * (y - y.mean())).mean(),
        lambda out, y: ((out - y).abs() < 300).float().mean(),
        lambda out, y: ((out > 0) == (y > 0)).float().mean(),
        lambda out, y: {"worst": (out - y).max()},
        lambda out, y: stock.r2_score(y, out),
    ],
)
def test_metrics_of_a_column_against_flat_targets(metric):
    y = 1000 * torch.randn(50)
    out = y + 300 * torch.randn(50)
    found = quiet(nn.Identity(), loss="mse").evaluate((out[:, None], y), {"it": metric})["it"]
    torch.testing.assert_close(found, metric(out, y))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.bool])
@pytest.mark.parametrize("y_shape", [(30,), (30, 1)])
def test_labels_of_any_dtype(dtype, y_shape):
    logits, y = torch.randn(30, 2), torch.arange(30) % 2
    losses = [
        (logits, nn.CrossEntropyLoss(), F.cross_entropy(logits, y)),
        (logits, lambda out, y: 2 * F.cross_entropy(out, y), 2 * F.cross_entropy(logits, y)),
        (logits.diff(), nn.BCEWithLogitsLoss(), F.cross_entropy(logits, y)),
        (logits.diff().sigmoid(), F.binary_cross_entropy, F.cross_entropy(logits, y)),
    ]
    for out, loss, expected in losses:
        found = quiet(nn.Identity(), loss=loss).evaluate((out, y.view(y_shape).to(dtype)))
        assert found["loss"] == pytest.approx(expected.item(), 1e-5)
    hits = {"hits": lambda out, y: (out.argmax(1) == y).sum()}
    found = quiet(nn.Identity()).evaluate((logits, y.view(y_shape).to(dtype)), hits)
    assert found["hits"] == (logits.argmax(1) == y).sum()


@pytest.mark.parametrize("starts_training", [False, True])
def test_a_loss_module_follows_the_mode_but_a_frozen_network_in_it_does_not(starts_training):
    class Perceptual(nn.Module):
        def __init__(self):
            super().__init__()
            self.seen = set()

        def forward(self, outputs, y):
            self.seen.add((model.training, self.training))
            return F.mse_loss(self.network(outputs), self.network(y))

    model, loss, x = nn.Linear(4, 4), Perceptual().train(starts_training), torch.randn(40, 4)
    loss.network = nn.BatchNorm1d(4).eval() if starts_training else nn.Identity()
    before = copy.deepcopy(loss.state_dict())
    quiet(model, loss=loss).fit((x, x), (x, x))
    assert loss.seen == {(True, True), (False, False)}
    assert_identical(loss.state_dict(), before)


@pytest.mark.parametrize("loss", ["cross_entropy", nn.CrossEntropyLoss()])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_classifier_that_squeezes_a_lone_row(loss, batch_size):
    class Squeezed(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    (x, y), squeezed, plain = blobs(9), Squeezed(4, 3), nn.Linear(4, 3)
    plain.load_state_dict(squeezed.state_dict())
    results = []
    for model in (squeezed, plain):
        torch.manual_seed(0)
        trainer = quiet(model, loss=loss, batch_size=batch_size, epochs=1)
        trainer.fit((x, y), (x[2:3], y[2:3]))
        accuracy = torch.tensor(trainer.evaluate((x, y))["accuracy"])
        results.append([trainer.predict_proba(x), trainer.predict(x[:1]).float(), accuracy])
    assert_near(*results)
