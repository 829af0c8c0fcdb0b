import copy
import math
import multiprocessing
import os
import random
import signal
import time
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, MultiStepLR
from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

import mlfast
from mlfast import EarlyStopping
from mlfast.models import MLP
from tests.accuracy import assert_identical
from tests.backends import run_python
from tests.training.helpers import blobs, quiet


class Jittered(Dataset):
    """Draws from all three global generators."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + random.random() + np.random.rand() + torch.rand(()), self.y[row]


def noisy_model():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))


def run(make_model, form, seed=0, **settings):
    torch.manual_seed(0)
    data = form(*blobs(70))
    for generator in (torch.manual_seed, random.seed, np.random.seed):
        generator(seed)
    settings = {"scheduler": lambda o: MultiStepLR(o, [1, 3]), "lr": 0.01} | settings
    trainer = quiet(make_model(), **settings)
    return trainer.fit(data), trainer.model.state_dict()


def pair(x, y):
    return x, y


@pytest.mark.parametrize(
    ("make_model", "form", "settings"),
    [
        (noisy_model, pair, {"early_stopping": EarlyStopping()}),
        (noisy_model, Jittered, {"mixed_precision": torch.float16}),
        (
            noisy_model,
            lambda *data: DataLoader(Jittered(*data), 20, True, generator=torch.Generator()),
            {},
        ),
        (noisy_model, pair, {"optimizer": torch.optim.LBFGS}),
        (lambda: MLP(4, 8, 3), pair, {}),
    ],
)
def test_resumes_exactly(make_model, form, settings, tmp_path):
    expected = run(make_model, form, **settings)
    settings = settings | {"checkpoint": tmp_path / "new folder" / "run"}
    run(make_model, form, epochs=2, **settings)
    for _ in range(2):  # the second finds the run finished
        history, weights = run(make_model, form, seed=1, **settings)
        assert history == expected[0]
        assert_identical(weights, expected[1])


def kill_at_random_moments(folder):
    """Forks, so that each attempt starts in milliseconds."""
    settings = {"epochs": 60, "early_stopping": EarlyStopping(60)}
    run(noisy_model, pair, **settings | {"epochs": 1}, checkpoint=f"{folder}/warm up")
    start = time.perf_counter()
    expected = run(noisy_model, pair, **settings, checkpoint=f"{folder}/whole")
    seconds, moments, kills = time.perf_counter() - start, random.Random(0), 0
    settings["checkpoint"] = f"{folder}/killed"
    while True:
        child = multiprocessing.get_context("fork").Process(
            target=run, args=(noisy_model, pair), kwargs=settings
        )
        child.start()
        child.join(moments.uniform(0, seconds / 10) * (1 + kills / 10))
        child.kill()
        child.join()
        if child.exitcode != -signal.SIGKILL:
            break
        kills += 1
    assert (child.exitcode, kills > 1) == (0, True)
    history, weights = run(noisy_model, pair, seed=1, **settings)
    assert history == expected[0]
    assert_identical(weights, expected[1])


def test_survives_being_killed(tmp_path):
    program = f"import {__name__} as t; t.kill_at_random_moments({str(tmp_path)!r}); print('ok')"
    assert run_python("-c", program) == "ok\n"


@pytest.mark.parametrize(
    ("model", "settings", "rows", "cause"),
    [
        (nn.Linear(4, 3), {"lr": 0.5}, 0, "different lr"),
        (nn.Linear(4, 3), {"optimizer": "sgd"}, 0, "different optimizer"),
        (nn.Linear(4, 3), {"batch_size": 31}, 0, "training data or batch size"),
        (nn.Linear(4, 3), {}, 1, "training data"),
        (nn.Linear(4, 4), {}, 0, "different model"),
        (nn.Linear(4, 3), {"optimizer": partial(torch.optim.Adam, amsgrad=True)}, 0, "amsgrad"),
        (nn.Linear(4, 3), {"scheduler": partial(CosineAnnealingLR, T_max=8)}, 0, "scheduler"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(model, settings, rows, cause, tmp_path):
    (x, y), path = blobs(), tmp_path / "run"
    usual = {"checkpoint": path, "scheduler": partial(CosineAnnealingLR, T_max=5)}
    quiet(nn.Linear(4, 3), **usual).fit((x, y))
    content, x[:rows] = path.read_bytes(), 0
    with pytest.raises(ValueError, match=cause):
        quiet(model, **usual | settings).fit((x, y))
    assert path.read_bytes() == content


@pytest.mark.parametrize("kind", [TensorDataset, Jittered])
@pytest.mark.parametrize(
    "fold", [Subset, lambda data, rows: DataLoader(data, 20, sampler=SubsetRandomSampler(rows))]
)
def test_another_folds_checkpoint_is_refused(kind, fold, tmp_path):
    data, trainer = kind(*blobs()), quiet(nn.Linear(4, 3), checkpoint=tmp_path / "run")
    trainer.fit(fold(data, np.arange(75)))
    with pytest.raises(ValueError, match="different training data"):
        trainer.fit(fold(data, np.arange(75, 150)))


def test_a_run_that_a_callback_stopped_can_go_on(tmp_path):
    trainer = quiet(nn.Linear(4, 3), checkpoint=tmp_path / "run", callbacks=[lambda _: True])
    data = blobs()
    assert [trainer.fit(data).epochs for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("is_validated", [False, True])
def test_a_slow_blow_up_leaves_a_trained_model_as_it_was(is_validated):
    model, x = nn.Linear(6, 1), torch.randn(64, 6)
    data, before = (
        (x, model(x).detach() + 0.01 * torch.randn(64, 1)),
        copy.deepcopy(model.state_dict()),
    )
    trainer = quiet(model, loss="mse", optimizer="sgd", lr=5, epochs=99)
    with pytest.raises(FloatingPointError):
        trainer.fit(data, data if is_validated else None)
    assert trainer.history.epochs > 2
    assert_identical(model.state_dict(), before)


def test_a_saved_model_is_not_overwritten(tmp_path):
    mlfast.save(MLP(4, 2, 3), path := tmp_path / "model")
    with pytest.raises(ValueError, match="not a checkpoint"):
        quiet(MLP(4, 2, 3), checkpoint=path).fit(blobs())
    assert isinstance(mlfast.load(path), MLP)


@pytest.mark.parametrize("when", ["in a batch", "after the epoch", "from a callback"])
def test_ctrl_c_loses_no_finished_epoch(when, tmp_path):
    model, data, path = nn.Linear(4, 3), blobs(), tmp_path / "run"

    def press(history):
        if history.epochs == 2 and when == "from a callback":
            raise KeyboardInterrupt
        if history.epochs == 2 and when == "after the epoch":
            os.kill(os.getpid(), signal.SIGINT)
        elif history.epochs == 2:
            model.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGINT))

    trainer, previous = (
        quiet(model, checkpoint=path, callbacks=[press]),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(data)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert trainer.history.epochs == 2
    assert mlfast.load(path)["standings"]["history"] == trainer.history


@pytest.mark.parametrize("result", [True, np.True_, torch.tensor(True), 1, "text", None])
def test_only_true_from_a_callback_ends_the_run(result):
    history = quiet(nn.Linear(4, 3), callbacks=[lambda _: result]).fit(blobs())
    assert history.epochs == (5 if type(result) in (int, str, type(None)) else 1)


@pytest.mark.parametrize("model", [nn.Linear(4, 3), MLP(4, 5, 3)])
@pytest.mark.parametrize("good_epochs", [0, 2])
@pytest.mark.parametrize("batch_size", [32, None])
def test_divergence_is_an_error_that_keeps_the_best_weights(model, good_epochs, batch_size):
    model = copy.deepcopy(model)
    best, optimizer = [copy.deepcopy(model.state_dict())], torch.optim.SGD(model.parameters())

    def set_rate(history):
        best.append(copy.deepcopy(model.state_dict()))
        optimizer.param_groups[0]["lr"] = 0.01 if history.epochs < good_epochs else math.inf

    set_rate(mlfast.History())
    trainer = quiet(
        model, optimizer=optimizer, lr=1e-3, callbacks=[set_rate], batch_size=batch_size
    )
    with pytest.raises(FloatingPointError, match=f"in epoch {good_epochs + 1}.*lower lr"):
        trainer.fit(blobs())
    assert_identical(model.state_dict(), best[-1])
