"""A checkpoint resumes its own run, and no other."""

import copy
import os
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.optim import SGD
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader, Dataset, IterableDataset

from mlfast.preprocessing import TextDataset, WordTokenizer
from tests.accuracy import assert_identical
from tests.training.helpers import quiet

X = torch.from_numpy(np.random.RandomState(0).randn(90, 4)).float()
Y = torch.arange(90) % 3


class Rows(Dataset):
    def __init__(self, change=lambda x: x, y=Y):
        self.change, self.hidden_y = change, y

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return self.change(X[row]), self.hidden_y[row]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield from self.rows


class Scaled(nn.Linear):
    """It starts from zeros, and does not print its scale."""

    def __init__(self, scale=1.0):
        super().__init__(4, 3)
        self.scale = scale
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x):
        return self.scale * super().forward(x)


def own_noise(x):
    return x + np.random.default_rng().normal()


def penalised(strength):
    model = Scaled()
    return {
        "model": model,
        "loss": lambda out, y: F.cross_entropy(out, y) + strength * model.weight.square().sum(),
    }


def chained(o, v):
    parts = [schedulers.ConstantLR(o, 1, 1), schedulers.ExponentialLR(o, v / 4)]
    return schedulers.SequentialLR(o, parts, [1])


#: Settings by a number, and the difference that another number is refused for.
RUNS = {
    "inputs": (lambda v: {"data": Rows(lambda x: x * v)}, "training data"),
    "labels": (lambda v: {"data": Rows(own_noise, Y.roll(v))}, "training data"),
    "augmentation": (lambda v: {"data": Rows(lambda x: x + v * torch.randn(4))}, "training data"),
    "stream": (lambda v: {"data": Stream(list(zip(X * v, Y, strict=True)))}, "training data"),
    "collation": (
        lambda v: {"data": DataLoader(range(90), 9, collate_fn=lambda r: (X[r] * v, Y[r]))},
        "training data",
    ),
    "shuffling": (lambda v: {"data": DataLoader(Rows(), 9, v == 1)}, "order"),
    "validation": (lambda v: {"validation": Rows(lambda x: x * v)}, "validation data"),
    "model": (lambda v: {"model": Scaled(v)}, "model"),
    "partial": (lambda v: {"loss": partial(F.cross_entropy, label_smoothing=v / 10)}, "loss"),
    "class weight": (
        lambda v: {"loss": lambda out, y: F.cross_entropy(out, y, torch.tensor([1.0, 1, v]))},
        "loss",
    ),
    "threshold": (
        lambda v: {"data": (X, X[:, 1:]), "loss": partial(F.huber_loss, delta=4 * v)},
        "loss",
    ),
    "penalty": (lambda v: penalised(v / 10), "loss"),
    "metric": (lambda v: {"metrics": {"m": lambda out, y: (out > v).float().mean()}}, "metric"),
    "group": (
        lambda v: {"optimizer": lambda p, lr: SGD([{"params": p, "weight_decay": v / 10}], lr)},
        "parameter groups",
    ),
    "members": (lambda v: {"optimizer": lambda p, lr: SGD(p[:v], lr)}, "parameter groups"),
    "peak": (lambda v: {"scheduler": lambda o: schedulers.OneCycleLR(o, v, 20)}, "schedule"),
    "drop": (
        lambda v: {"scheduler": lambda o: schedulers.LambdaLR(o, lambda e: 0.1 ** (e >= v))},
        "schedule",
    ),
    "inner scheduler": (lambda v: {"scheduler": partial(chained, v=v)}, "schedule"),
}


def run(path, epochs, model=None, data=(X, Y), validation=None, **settings):
    trainer = quiet(model or nn.Linear(4, 3), epochs=epochs, checkpoint=path, **settings)
    return trainer.fit(data, validation)


@pytest.mark.parametrize("name", RUNS)
def test_what_acts_otherwise_is_refused_and_what_acts_alike_resumes(name, tmp_path):
    (settings, cause), path = RUNS[name], tmp_path / "run"
    first = run(path, 2, **settings(1))
    other, content = {"model": nn.Linear(4, 3)} | settings(2), path.read_bytes()
    weights = copy.deepcopy(other["model"].state_dict())
    with pytest.raises(ValueError, match=f"different.*{cause}"):
        run(path, 3, **other)
    assert path.read_bytes() == content
    assert_identical(other["model"].state_dict(), weights)
    assert run(path, 3, **settings(1))["loss"][:-1] == first["loss"]


def test_one_corrected_label_is_found(tmp_path):
    texts, labels = ["good film", "bad film"] * 500, [1, 0] * 500
    data = partial(TextDataset, texts, tokenizer=WordTokenizer().fit(texts))
    run(tmp_path / "run", 1, nn.EmbeddingBag(9, 2), data(labels))
    with pytest.raises(ValueError, match="different training data"):
        run(tmp_path / "run", 2, nn.EmbeddingBag(9, 2), data([0, *labels[1:]]))


@pytest.mark.parametrize("is_reused", [False, True])
def test_what_callbacks_and_schedulers_change_does_not_stop_a_resume(is_reused, tmp_path):
    def settings():
        model = Scaled()
        optimizer = SGD(model.parameters(), 0.1)
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": schedulers.ExponentialLR(optimizer, 0.5),
            "loss": lambda out, y: model.scale * F.cross_entropy(out, y),
            "callbacks": [lambda history: setattr(model, "scale", 1 + history.epochs)],
        }

    first = settings()
    for epochs in (2, 3, 4):
        assert run(tmp_path / "run", epochs, **first if is_reused else settings()).epochs == epochs


def test_a_checkpoint_does_not_change_the_run(tmp_path):
    def result(path):
        torch.manual_seed(0)
        model = prune.l1_unstructured(nn.Linear(4, 3), "weight", 0.5)
        once = Stream(iter(zip(X, Y, strict=True)))
        histories = [run(path and path / "rows", 2, model, Rows(lambda x: x + torch.randn(4)))]
        histories.append(run(path and path / "stream", 1, model, once))
        return histories, model.state_dict(), torch.rand(1)

    torch.testing.assert_close(result(tmp_path), result(None), rtol=0, atol=0)


def test_a_dataset_with_workers_is_read_only_in_them(tmp_path):
    readers, main = [], os.getpid()
    forked = {"num_workers": 1, "multiprocessing_context": "fork"}  # a lambda cannot be pickled
    data = Rows(lambda x: readers.append(os.getpid()) or x + torch.randn(4))
    run(tmp_path / "run", 1, data=DataLoader(data, 30, **forked))
    assert main not in readers
    assert run(tmp_path / "run", 2, data=DataLoader(data, 30)).epochs == 2
    with pytest.raises(ValueError, match="different training data"):
        run(tmp_path / "run", 3, data=DataLoader(Rows(), 30, **forked))


def test_a_loss_with_weights_resumes_exactly(tmp_path):
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.rand(()))

        def forward(self, out, y):
            return F.cross_entropy(out * self.temperature, y)

    def result(path, epochs, seed):
        torch.manual_seed(seed)
        loss = Tempered()
        run(path, epochs, loss=loss, optimizer=lambda p, lr: SGD([*p, loss.temperature], lr))
        return loss.temperature

    result(tmp_path / "run", 2, seed=0)
    assert_identical(result(tmp_path / "run", 4, seed=1), result(None, 4, seed=0))
