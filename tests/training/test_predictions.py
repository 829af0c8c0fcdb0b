import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, StackDataset, TensorDataset

import mlfast
from mlfast.models import MLP, transfer
from mlfast.training.predictions import joined
from tests.accuracy import assert_identical
from tests.backends import run_python
from tests.training.helpers import blobs, quiet


class Shuffled:
    def __iter__(self):
        return iter(np.random.default_rng().permutation(150))


@pytest.mark.parametrize("kind", [TensorDataset, StackDataset])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shuffle": True}, "shuffles"),
        ({"sampler": Shuffled()}, "shuffles"),
        ({"sampler": DistributedSampler(range(150), 1, 0)}, "shuffles"),
        ({"drop_last": True}, "drops its last rows"),
    ],
)
def test_a_loader_that_loses_track_of_rows_is_refused(kind, settings, message):
    trainer, loader = quiet(nn.Linear(4, 3)), DataLoader(kind(*blobs()), 32, **settings)
    for method in (trainer.predict, trainer.predict_proba):
        with pytest.raises(ValueError, match=message):
            method(loader)


@pytest.mark.parametrize("kind", [TensorDataset, StackDataset])
def test_a_loader_with_an_order_of_its_own_keeps_it(kind):
    x, trainer, rows = torch.randn(9, 2), quiet(nn.Identity(), loss="mse"), [4, 1, 7]
    for settings in ({"sampler": rows}, {"sampler": iter(rows)}, {"batch_sampler": [[4, 1], [7]]}):
        assert_identical(trainer.predict(DataLoader(kind(x), **settings)), x[rows])


@pytest.mark.parametrize("expected_rows", [0, 5, 7, 20])
def test_parts_are_joined_whatever_number_was_expected(expected_rows):
    whole = torch.randn(7, 2)
    assert_identical(joined(whole.split(3), expected_rows), whole)


def test_memory_is_that_of_the_result():
    program = """
import torch, mlfast
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
trainer, x = mlfast.Trainer(torch.nn.Linear(1, 5000)), torch.randn(10_000, 1)
trainer.predict_proba(x[:300])
start = peak()
for method in (trainer.predict, trainer.predict_proba):
    method(x)
    print(peak() - start)
"""
    for_labels, for_200_mb = map(int, run_python("-c", program).split())
    assert for_labels < 50
    assert for_200_mb < 260


@pytest.mark.parametrize(
    "make_frame",
    [
        lambda x: pd.DataFrame(x, columns=list("abcd")),
        lambda x: pd.DataFrame(x, columns=pd.date_range("2020", periods=4)),
        lambda x: pl.DataFrame(x, schema=list("abcd")),
    ],
)
def test_column_names_stay_with_the_model(make_frame, tmp_path):
    (x, y), path = blobs(), tmp_path / "model"
    frame = make_frame(x.numpy())
    backwards, model = frame[frame.columns[::-1]], MLP(4, 8, 3)
    quiet(model, callbacks=[lambda _: mlfast.save(model, path)]).fit((frame, y))
    loaded = mlfast.load(path)
    assert_identical(quiet(loaded).predict_proba(backwards), quiet(model).predict_proba(x))
    assert quiet(loaded, lr=0).fit((backwards, y))["accuracy"][0] > 0.95
    tuned = transfer(loaded, 2)
    assert_identical(tuned.features((backwards, y)), tuned.features((x, y)))


def test_a_refused_fit_leaves_no_names(tmp_path):
    (x, y), path = blobs(), tmp_path / "run"
    frame = pd.DataFrame(x.numpy())
    quiet(nn.Linear(4, 3), checkpoint=path).fit((frame, y))
    trainer = quiet(nn.Linear(4, 3), checkpoint=path, epochs=6)
    with pytest.raises(ValueError, match="different training data"):
        trainer.fit((frame[frame.columns[::-1]], y))
    assert trainer.fit((frame, y)).epochs == 6
