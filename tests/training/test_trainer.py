import copy
import math

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from mlfast import EarlyStopping, Trainer
from tests.accuracy import assert_identical, assert_near


def blobs(rows=150, classes=3):
    y = torch.arange(rows) % classes
    return 5 * torch.eye(4)[y] + torch.randn(rows, 4), y


def quiet(model, **settings):
    return Trainer(
        model, **{"epochs": 5, "lr": 0.1, "batch_size": 32, "progress": False} | settings
    )


FORMS = {
    "tensors": lambda x, y: (x, y),
    "float64 arrays": lambda x, y: (x.double().numpy(), y.numpy().astype(np.uint8)),
    "reversed, big-endian": lambda x, y: (x.numpy().astype(">f4")[::-1], y.numpy()[::-1]),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "pandas": lambda x, y: (pd.DataFrame(x.numpy()), pd.Series(y.numpy())),
    "label column": lambda x, y: (x, y[:, None].int()),
    "TensorDataset": TensorDataset,
    "Dataset": StackDataset,
    "DataLoader": lambda x, y: DataLoader(StackDataset(x, y), 20, shuffle=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_learns_from_any_form_of_data(form):
    x, y = blobs()
    trainer = quiet(nn.Linear(4, 3))
    history = trainer.fit(FORMS[form](x, y))
    assert history["loss"][-1] < history["loss"][0] / 3
    assert trainer.evaluate(FORMS[form](x, y)) == pytest.approx(trainer.evaluate((x, y)), rel=1e-4)
    assert (trainer.predict(x) == y).float().mean() > 0.95


@pytest.mark.parametrize(("name", "stock"), [("sgd", torch.optim.SGD), ("Adam", torch.optim.Adam)])
def test_matches_a_plain_loop(name, stock):
    (x, y), model = blobs(), nn.Linear(4, 3)
    plain = copy.deepcopy(model)
    quiet(model, optimizer=name, batch_size=len(x)).fit((x, y))
    optimizer = stock(plain.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        F.cross_entropy(plain(x), y).backward()
        optimizer.step()
    assert_near(model.parameters(), plain.parameters())


def test_loss_is_the_mean_over_rows():
    (x, y), model = blobs(33), nn.Linear(4, 3)
    assert quiet(model).evaluate((x, y))["loss"] == pytest.approx(
        F.cross_entropy(model(x), y).item()
    )


def test_one_logit_is_a_binary_classifier():
    x, y = blobs(classes=2)
    trainer = quiet(nn.Linear(4, 1))
    trainer.fit((x, y.bool()))
    assert (trainer.predict(x) == y).float().mean() > 0.95
    assert_near(trainer.predict_proba(x)[:, 1], trainer.model(x).sigmoid()[:, 0])


def test_regression_does_not_broadcast_targets():
    x = torch.randn(200, 4)
    trainer = quiet(nn.Linear(4, 1), loss="mse", optimizer="sgd", epochs=20)
    trainer.fit((x, x.sum(1)))
    torch.testing.assert_close(trainer.predict(x)[:, 0], x.sum(1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("form", ["tensors", "Dataset"])
def test_lone_last_row_does_not_break_batch_norm(form):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    assert quiet(model, batch_size=64).fit(FORMS[form](*blobs(65))).epochs == 5


@pytest.mark.parametrize("form", ["tensors", "Dataset"])
def test_early_stopping_holds_out_rows_that_it_never_trains_on(form):
    model, seen = nn.Linear(1, 2), {True: set(), False: set()}
    rows = torch.arange(100.0)[:, None]
    model.register_forward_pre_hook(
        lambda module, x: seen[module.training].update(x[0].flatten().tolist())
    )
    history = quiet(model, early_stopping=EarlyStopping()).fit(
        FORMS[form](rows, torch.arange(100) % 2)
    )
    assert len(seen[True]) == 90
    assert len(seen[False] - seen[True]) == 10
    assert "val_accuracy" in history


def test_evaluation_leaves_modes_and_statistics_alone():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout().eval(), nn.Linear(4, 3))
    before = copy.deepcopy(model.state_dict())
    quiet(model).evaluate(blobs())
    assert [layer.training for layer in model] == [True, False, True]
    assert_identical(model.state_dict(), before)


def test_divergence_is_an_error():
    x = torch.randn(64, 4)
    with pytest.raises(FloatingPointError, match="training loss became"):
        quiet(nn.Linear(4, 1), loss="mse", optimizer="sgd", lr=1e12).fit((x, x.sum(1)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x, y.float()), "integer labels.*name a loss"),
        (lambda x, y: (x, y + 1), "labels from 0 to 2, got 1 to 3"),
        (lambda x, y: (x, y - 100), "labels from 0 to 2"),
        (lambda x, y: (x, F.one_hot(y)), "y must have shape"),
        (lambda x, y: (x, y[1:]), "equal lengths"),
        (lambda x, y: (x[:0], y[:0]), "at least one row"),
        (lambda x, y: (x.index_fill(0, torch.tensor(77), math.nan), y), "x must be finite.*row 77"),
        (lambda x, y: x, r"data must be \(x, y\)"),
    ],
)
def test_bad_data_is_refused_before_any_weight_changes(spoil, message):
    model = nn.Linear(4, 3)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        quiet(model).fit(spoil(*blobs()))
    assert_identical(model.state_dict(), before)


def test_ignored_labels_do_not_count_against_accuracy():
    (x, y), model = blobs(32), nn.Linear(4, 3)
    y = model(x).argmax(1).where(y > 0, -100)
    assert quiet(model, loss=nn.CrossEntropyLoss()).evaluate((x, y))["accuracy"] == 1


def test_parameter_that_is_a_slice_of_something_larger():
    model, whole = nn.Linear(4, 3), torch.zeros(3, 8)
    model.weight = nn.Parameter(whole[:, :4])
    assert quiet(model).fit(blobs())["accuracy"][-1] > 0.95
    assert not whole[:, 4:].any()
