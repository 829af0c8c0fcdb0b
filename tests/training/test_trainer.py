import copy
import functools
import math

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import mlfast
from mlfast import EarlyStopping
from tests.accuracy import assert_identical, assert_near
from tests.training.helpers import blobs, quiet

FORMS = {
    "tensors": lambda x, y: (x, y),
    "float64 arrays": lambda x, y: (x.double().numpy(), y.numpy().astype(np.uint8)),
    "reversed, big-endian": lambda x, y: (x.numpy().astype(">f4")[::-1], y.numpy()[::-1]),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "pandas": lambda x, y: (pd.DataFrame(x.numpy()), pd.Series(y.numpy())),
    "nullable": lambda x, y: (
        pd.DataFrame(x.numpy()).convert_dtypes(),
        pd.Series(y.numpy(), dtype="Int8"),
    ),
    "Dataset of lists": lambda x, y: StackDataset(x.tolist(), y.tolist()),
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
    torch.testing.assert_close(
        trainer.evaluate(FORMS[form](x, y)), trainer.evaluate((x, y)), rtol=1e-4, atol=0
    )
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


def plain_loop(model, data, optimizer, steps, after_step=lambda: None):
    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(data[0]), data[1])).backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
        after_step()


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, torch.optim.RMSprop, torch.optim.AdamW])
@pytest.mark.parametrize("as_instance", [False, True])
def test_any_optimizer(kind, as_instance):
    (x, y), model = blobs(), nn.Linear(4, 3).double()
    plain = copy.deepcopy(model)
    optimizer = kind(model.parameters(), lr=0.1) if as_instance else kind
    quiet(model, optimizer=optimizer, batch_size=None, epochs=2).fit((x, y))
    plain_loop(plain, (x.double(), y), kind(plain.parameters(), lr=0.1), 2)
    assert_near(model.parameters(), plain.parameters())


@pytest.mark.parametrize(
    ("scheduler", "every", "last_lr"),
    [
        (lambda o: schedulers.ExponentialLR(o, 0.5), None, 0.1 / 2**5),
        (lambda o: schedulers.ExponentialLR(o, 0.5), "batch", 0.1 / 2**25),
        (lambda o: schedulers.OneCycleLR(o, 0.1, 26), None, 0.1 / 25e4),
        (lambda o: schedulers.ReduceLROnPlateau(o, patience=0, threshold=0.99999), None, 1e-5),
    ],
)
@pytest.mark.parametrize("kind", [nn.Linear, mlfast.models.LogisticRegression])
@pytest.mark.filterwarnings("error")
def test_schedulers_step_when_they_should(kind, scheduler, every, last_lr):
    model = kind(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    quiet(model, optimizer=optimizer, scheduler=scheduler, schedule_every=every).fit(blobs())
    assert optimizer.param_groups[0]["lr"] == pytest.approx(last_lr)


def test_single_examples():
    model, sizes = nn.Linear(4, 3), []
    model.register_forward_pre_hook(lambda m, x: sizes.append(len(x[0])) if m.training else None)
    assert quiet(model, batch_size=1, epochs=2, lr=0.02).fit(blobs(60))["accuracy"][-1] > 0.9
    assert sizes == [1] * 120


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_mixed_precision(precision):
    model, seen = nn.Linear(4, 3), set()
    model.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    trainer, (x, y) = quiet(model, mixed_precision=precision), blobs()
    trainer.fit((x, y))
    assert trainer.evaluate((x, y))["accuracy"] > 0.95
    assert seen == {precision}
    assert model.weight.dtype == trainer.predict_proba(x).dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64, torch.bool])
def test_integers_are_measurements_or_tokens_as_the_model_needs(dtype):
    y = torch.arange(60) % 2
    x = y[:, None].expand(-1, 4).to(dtype)
    for model in (nn.Linear(4, 2), nn.EmbeddingBag(2, 2)):
        trainer = quiet(model)
        trainer.fit((x, y))
        assert_identical(trainer.predict(x), y)


def test_a_model_that_works_in_place_does_not_change_the_data():
    (x, y), model = blobs(), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 3))
    before = x.clone()
    quiet(model, batch_size=None).fit((x, y), (x, y))
    assert_identical(x, before)


def test_a_frozen_block_keeps_its_statistics():
    frozen = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False)).requires_grad_(False)
    model, before = nn.Sequential(frozen, nn.BatchNorm1d(4)), copy.deepcopy(frozen.state_dict())
    quiet(model).fit(blobs())
    assert_identical(frozen.state_dict(), before)
    assert model[1].num_batches_tracked == 25


def test_any_metric_is_measured_on_all_validation_rows_and_can_be_monitored():
    def rows(outputs, _):
        return len(outputs)

    trainer = quiet(
        nn.Linear(4, 3), metrics=[rows], early_stopping=EarlyStopping(monitor="val_roc_auc")
    )
    history = trainer.fit(blobs(), blobs(70))
    assert set(history["val_rows"]) == {70}
    assert history["val_roc_auc"][history.best_epoch] == max(history["val_roc_auc"]) > 0.95


def test_progress_counts_batches(capsys):
    quiet(nn.Linear(4, 3), progress=True).fit(blobs())
    assert "25/25" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "adamm"}, "optimizer must be"),
        ({"lr": -1}, "lr must be"),
        ({"metrics": ["f2"]}, "a metric must be"),
        ({"metrics": [lambda *_: 0, lambda *_: 1]}, "different names"),
        ({"mixed_precision": True}, "mixed_precision must be"),
        ({"optimizer": functools.partial(torch.optim.SGD, lr=0.5)}, "give it once"),
        ({"optimizer": torch.optim.SGD(nn.Linear(4, 3).parameters(), 0.1)}, "holds none of"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number for a batch"),
        ({"cuda_graph": True}, "needs a model on a CUDA device"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        quiet(nn.Linear(4, 3), **settings).fit(blobs())


def test_select_chooses_on_the_validation_data():
    train, validation = blobs(), blobs(50)
    candidates = {lr: quiet(nn.Linear(4, 3), optimizer="sgd", lr=lr) for lr in (0, 1e38, 0.1)}
    name, trainer, scores = mlfast.select(candidates, train, validation)
    assert (name, trainer) == (0.1, candidates[0.1])
    assert scores[0] > scores[0.1] == trainer.evaluate(validation)["loss"]
    assert math.isnan(scores[1e38])
    with pytest.raises(ValueError, match="must not share weights"):
        mlfast.select({"a": trainer, "b": quiet(trainer.model)}, train, validation)


def test_an_optimizers_own_rate_is_used():
    assert (
        mlfast.Trainer(nn.Linear(4, 3), optimizer=functools.partial(torch.optim.SGD, lr=0.5)).lr
        == 0.5
    )


@pytest.mark.parametrize("batch_size", [1, 20, None])
def test_weighted_and_ignored_labels_give_torchs_mean(batch_size):
    (x, y), model = blobs(), nn.Linear(4, 3)
    y, loss = y.sort()[0], nn.CrossEntropyLoss(torch.tensor([1, 1, 20.0]))
    y[:25] = -100
    trainer = quiet(model, loss=loss, batch_size=batch_size, epochs=1)
    assert trainer.evaluate((x, y))["loss"] == pytest.approx(loss(model(x), y).item())
    assert math.isfinite(trainer.fit((x, y))["loss"][0])
    with pytest.raises(ValueError, match="labels from 0 to 2"):
        trainer.fit((x, y.abs()))


def test_columns_are_matched_by_name():
    x, y = blobs()
    frame = pd.DataFrame(x[:, :3].numpy(), columns=list("abc")).assign(flag=True)
    trainer, backwards = quiet(nn.Linear(4, 3)), frame[frame.columns[::-1]]
    assert trainer.fit((frame, y), (backwards, y))["val_accuracy"][-1] > 0.95
    assert_identical(trainer.predict(backwards), trainer.predict(frame))
    with pytest.raises(ValueError, match="columns that fit was given"):
        trainer.predict(frame.rename(columns={"a": "z"}))


def test_a_tuple_of_rows_and_a_model_that_squeezes():
    class Squeezed(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    trainer = quiet(Squeezed(1, 1), batch_size=2)
    assert trainer.predict(((1.0,), (2.0,), (3.0,))).shape == (3,)
    assert "roc_auc" in trainer.evaluate((torch.rand(3, 1), torch.arange(3) % 2))
