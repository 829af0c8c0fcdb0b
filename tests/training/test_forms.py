"""Several inputs, outputs with fields, and labels that are names."""

import copy
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import mlfast
from mlfast.models import MLP, RBM
from tests.accuracy import assert_identical, assert_near
from tests.training.helpers import blobs, quiet

NAMES = np.array(["wren", "owl", "jay"])


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.embedding = nn.Linear(4, 3), nn.Embedding(5, 3)

    def forward(self, numbers, kind=None):
        return self.linear(numbers) + (0 if kind is None else self.embedding(kind))


class Whole(Two):
    def forward(self, batch):
        return super().forward(batch["numbers"], batch["kind"])


class WithFields(nn.Linear):
    def forward(self, input, labels=None):
        logits = super().forward(input)
        return SimpleNamespace(logits=logits, loss=None if labels is None else own(logits, labels))


def own(logits, y):
    return F.cross_entropy(logits, y) + logits.square().mean()


def run(start, data, **settings):
    torch.manual_seed(1)
    trainer = quiet(copy.deepcopy(start), **settings)
    trainer.fit(data)
    return trainer


SEVERAL = {
    "nested": lambda a, b, y: ((a, b), y),
    "flat": lambda a, b, y: (a.numpy(), b.byte(), y),
    "dict and targets": lambda a, b, y: ({"kind": b, "numbers": a}, y),
    "dict": lambda a, b, y: {"kind": b, "label": y, "numbers": a},
    "TensorDataset": TensorDataset,
    "Dataset": StackDataset,
    "nested Dataset": lambda a, b, y: StackDataset(StackDataset(a, b), y),
    "Dataset of dicts": lambda a, b, y: StackDataset(numbers=a.tolist(), kind=b, labels=y),
}


@pytest.mark.parametrize("form", SEVERAL)
def test_several_inputs(form, tmp_path):
    (a, y), b, model = blobs(34), torch.arange(34) % 5, Two()  # the last batch has two rows
    data, expected = SEVERAL[form](a, b, y), run(model, ((a, b), y), batch_size=None).model
    run(model, data, batch_size=None, epochs=2, checkpoint=tmp_path / "run")
    found = run(model, data, batch_size=None, checkpoint=tmp_path / "run").model
    assert_near(found.state_dict().values(), expected.state_dict().values())
    assert not found.embedding.weight.equal(model.embedding.weight)
    for x in (data, (a, b), {"kind": b, "numbers": a}):
        if (x is data) or isinstance(x, dict) == ("dict" in form):
            assert_near(quiet(found).predict_proba(x), expected(a, b).softmax(1))
    if form != "nested":
        assert quiet(model).fit(*mlfast.split(data)[:2]).epochs == 5


def test_a_dict_goes_whole_or_as_the_only_input_where_its_keys_are_no_parameters():
    (a, y), b = blobs(), torch.arange(150) % 5
    for model, x in ((Whole(), {"numbers": a, "kind": b}), (nn.Linear(4, 3), {"image": a})):
        assert (run(model, x | {"y": y}).predict(x) == y).float().mean() > 0.95


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t, x, y: t.fit(x, y), r"fit\(\(X, y\)\)"),
        (lambda t, x, y: t.fit(x.tolist(), y.tolist()), r"fit\(\(X, y\)\)"),
        (lambda t, x, y: t.fit(pd.DataFrame(x), pd.Series(NAMES[y])), r"fit\(\(X, y\)\)"),
        (lambda t, x, y: t.evaluate(x, y), r"evaluate\(\(X, y\)\)"),
        (lambda t, x, y: t.fit({"numbers": x, "answer": y}), "answer"),
        (lambda t, x, y: t.fit({"numbers": x}), "targets under one of"),
        (lambda t, x, y: t.fit(({"numbers": x, "kind": y[1:]}, y)), "equal lengths"),
        (lambda t, x, y: t.fit(((x, y), y), (x, y)), "same inputs"),
        (lambda t, x, y: t.predict(TensorDataset(x, y, y)), "cannot tell which"),
        (lambda t, x, y: t.fit((x, [*NAMES[y[1:]], None])), "got None in row 149"),
        (lambda t, x, y: t.fit((x, pd.Categorical([None, *NAMES[y[1:]]]))), "in row 0"),
        (lambda t, x, y: t.fit((x, np.arange(150).astype(str))), "150 classes"),
        (lambda t, x, y: t.fit((x, NAMES[y % 2]), (x, NAMES[y])), "got 'jay' in row 2"),
        (lambda t, x, y: t.evaluate((x, NAMES[y])), "not trained on named classes"),
    ],
)
def test_bad_data_leaves_the_model_as_it_was(call, message):
    model = Two()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        call(quiet(model), *blobs())
    assert_identical(model.state_dict(), before)
    assert getattr(model, "classes_", None) is None


@pytest.mark.parametrize(
    ("loss", "plain_loss"),
    [
        (None, own),
        ("cross_entropy", None),
        (own, own),
        (lambda out, y: own(out.logits, y), own),
        (nn.CrossEntropyLoss(label_smoothing=0.2),) * 2,
    ],
)
def test_outputs_with_logits_and_a_loss(loss, plain_loss):
    (x, y), model, plain = blobs(), WithFields(4, 3), nn.Linear(4, 3)
    plain.load_state_dict(model.state_dict())
    found, expected = run(model, (x, y), loss=loss), run(plain, (x, y), loss=plain_loss)
    assert_near(found.model.weight, expected.model.weight)
    assert found.evaluate((x, y))["loss"] == pytest.approx(expected.evaluate((x, y))["loss"])
    assert_near(found.predict_proba(x), expected.predict_proba(x))
    assert_identical(quiet(found.model).predict(x), expected.model(x).argmax(1))


def test_a_model_that_needs_no_targets():
    class Autoencoder(nn.Linear):
        def forward(self, input):
            return {"loss": F.mse_loss(super().forward(input), input)}

    losses = run(Autoencoder(4, 4), {"input": blobs()[0]}).history["loss"]
    assert losses[-1] < losses[0] / 5


def test_hugging_face_models_train_as_they_are():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=3)
    y = torch.arange(24) % 3
    x = torch.eye(3)[y][..., None, None] + 0.1 * torch.randn(24, 3, 16, 16)
    for data in ({"pixel_values": x, "labels": NAMES[y]}, (x, NAMES[y])):
        trainer = run(transformers.ResNetForImageClassification(config), data, epochs=30, lr=0.03)
        assert trainer.predict(x).tolist() == NAMES[y].tolist()
        assert trainer.history["accuracy"][-1] == trainer.evaluate(data)["accuracy"] == 1

    config = transformers.GPT2Config(vocab_size=7, n_positions=8, n_embd=16, n_layer=1, n_head=1)
    ids = (torch.arange(14)[:, None] + torch.arange(8)) % 7
    data = DataLoader(StackDataset(input_ids=ids, attention_mask=ids >= 0, labels=ids), 7)
    trainer = run(transformers.GPT2LMHeadModel(config), data, epochs=15, lr=0.03)
    assert_identical(trainer.predict({"input_ids": ids}).argmax(2), (ids + 1) % 7)


LABELS = {
    "array": lambda x, y: (x, NAMES[y]),
    "list": lambda x, y: (x, NAMES[y].tolist()),
    "Series": lambda x, y: (x, pd.Series(NAMES[y])),
    "column": lambda x, y: (x, pd.DataFrame({"bird": NAMES[y]})),
    "categories": lambda x, y: (x, pd.Series(NAMES[y], dtype=pd.CategoricalDtype(NAMES))),
    "Dataset": lambda x, y: StackDataset(x, NAMES[y].tolist()),
    "DataLoader": lambda x, y: DataLoader(StackDataset(x, NAMES[y].tolist()), 10),
}


@pytest.mark.parametrize("form", LABELS)
def test_named_labels(form, tmp_path):
    x, y = blobs()
    data = LABELS[form](x[y.argsort()], y.sort()[0])  # the first batches lack some classes
    mlfast.save(run(MLP(4, 8, 3), data, lr=0.03).model, tmp_path / "model")
    trainer = quiet(mlfast.load(tmp_path / "model"))
    predicted, classes = trainer.predict(x), trainer.model.classes_
    assert classes == (NAMES.tolist() if form == "categories" else sorted(NAMES))
    assert (predicted == NAMES[y]).mean() == pytest.approx(trainer.evaluate(data)["accuracy"])
    assert (predicted == NAMES[y]).mean() > 0.9
    assert [classes[i] for i in trainer.predict_proba(x).argmax(1)] == predicted.tolist()


def test_classes_stand_until_the_labels_are_others():
    (x, y), trainer = blobs(), quiet(nn.Linear(4, 5))
    trainer.fit((x, NAMES[y]))
    trainer.fit((x[y < 2], NAMES[y[y < 2]]))
    assert trainer.model.classes_ == sorted(NAMES)
    assert trainer.predict_proba(x).shape == (150, 3)
    trainer.fit((x, pd.Categorical(10 * y.numpy())))
    assert set(trainer.predict(x)) == {0, 10, 20}
    trainer.fit((x, y))
    assert trainer.predict(x).dtype == torch.int64


def test_categories_that_are_numbers_stay_so_in_a_regression():
    (x, y), trainer = blobs(), quiet(nn.Linear(4, 1), loss="mse")
    assert trainer.evaluate((x, pd.Categorical(10 * y.numpy()))) == trainer.evaluate((x, 10 * y))
    with pytest.raises(ValueError, match="must be numbers for a regression"):
        trainer.fit((x, NAMES[y]))


def test_an_rbm_matches_columns_by_name_and_compares_whole_schedules(tmp_path):
    frame, rbm = (
        pd.DataFrame(np.random.default_rng(0).random((20, 3)), columns=list("abc")),
        RBM(3, 2),
    )
    settings = {"epochs": 3, "progress": False, "checkpoint": tmp_path / "run"}
    rbm.fit(frame, lr=lambda epoch: 0.1, **settings)
    assert_identical(rbm.transform(frame[list("cab")]), rbm.transform(frame))
    with pytest.raises(ValueError, match="columns that fit was given"):
        rbm.free_energy(frame.rename(columns={"a": "z"}))
    with pytest.raises(ValueError, match="different schedule"):
        rbm.fit(frame, lr=lambda epoch: 0.1 / (1 + epoch), **settings)
    assert rbm.fit(frame[list("bca")], lr=0.1, **settings | {"epochs": 4}).epochs == 4
