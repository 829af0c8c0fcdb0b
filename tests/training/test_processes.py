"""Run under torchrun, this file trains each of `RUNS` and saves what every process ends with."""

import os
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, StackDataset

import mlfast
from mlfast import EarlyStopping
from mlfast.models import MLP, RBM
from mlfast.training import processes
from tests.accuracy import assert_identical
from tests.backends import run_python
from tests.training.helpers import blobs, quiet

STRIPES = torch.eye(3).repeat_interleave(4, 1).repeat(40, 1)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def supervised(
    form=lambda *data: data, layers=(), validation=None, after=(), weights=None, **settings
):
    torch.manual_seed(0)
    data = form(
        *blobs(102)
    )  # in batches of 33, parts are uneven and the last is too small to share
    torch.manual_seed(rank())
    model = nn.Sequential(*layers, MLP(4, 6, 3), *after).double()
    history = quiet(model, **{"batch_size": 33, "optimizer": "sgd"} | settings).fit(
        data, validation, sample_weight=weights
    )
    return dict(history), model.state_dict()


def generative(**settings):
    torch.manual_seed(rank())
    rbm = RBM(12, 8)
    settings = {"epochs": 20, "batch_size": 20, "lr": 0.3, "momentum": 0.5} | settings
    history = rbm.fit(STRIPES, **settings, progress=False)
    assert history.epochs < 20 or rbm.log_likelihood(STRIPES).mean() > -3.5
    return dict(history), rbm.state_dict()


def with_own_sampler(x, y):
    data = StackDataset(x, y)
    if not dist.is_initialized():
        return DataLoader(data, 34)
    batches = BatchSampler(DistributedSampler(data, shuffle=False), 17, drop_last=False)
    return DataLoader(data, batch_sampler=batches)


def resumed(train, path, **settings):
    train(epochs=2, checkpoint=path, **settings)
    return train(checkpoint=path, **settings)


class WithPenalty(nn.Module):
    def forward(self, logits):
        return {"logits": logits, "more": (logits.square(), logits.new_ones(()))}


def dice(logits, y):
    """It is no mean over rows."""
    return -(logits.softmax(1) * F.one_hot(y, 3)).sum() / logits.softmax(1).square().sum()


WEIGHTS = torch.tensor([1, 1, 20.0]).double()
LIKE_ONE_PROCESS = {
    "partial": lambda: supervised(loss=partial(F.cross_entropy, weight=WEIGHTS)),
    "summing function": lambda: supervised(
        loss=lambda *pair: F.cross_entropy(*pair, reduction="sum"), lr=0.003
    ),
    "summing module": lambda: supervised(loss=nn.MultiMarginLoss(reduction="sum"), lr=0.003),
    "dice": lambda: supervised(
        loss=dice,
        early_stopping=EarlyStopping(),
        batch_size=7,
        epochs=2,
        metrics={"ordered": lambda out, _: out.diff(dim=0).abs().sum()},
    ),
    "several outputs": lambda: supervised(
        after=[WithPenalty()],
        loss=lambda out, y: dice(out["logits"], y) + out["more"][0].mean().sqrt() / out["more"][1],
    ),
    "arrays": lambda: supervised(
        early_stopping=EarlyStopping(1, min_delta=0.2), metrics=["roc_auc"]
    ),
    "Dataset": lambda: supervised(StackDataset, optimizer="adam"),
    "DataLoader": lambda: supervised(lambda *data: DataLoader(StackDataset(*data), 25, True)),
    "DistributedSampler": lambda: supervised(with_own_sampler),
    "weighted": lambda: supervised(loss=nn.CrossEntropyLoss(WEIGHTS)),
    "summed": lambda: supervised(loss=nn.CrossEntropyLoss(reduction="sum"), lr=0.003),
    "accumulated": lambda: supervised(
        loss=nn.CrossEntropyLoss(WEIGHTS), accumulate=3, clip_norm=0.5, batch_size=11
    ),
    "accumulated dice": lambda: supervised(loss=dice, accumulate=2),
    "row weights": lambda: supervised(
        StackDataset, weights=torch.arange(102) % 4, early_stopping=EarlyStopping(), accumulate=2
    ),
    "one stops a step": lambda: supervised(
        step_callbacks=[lambda step: step.number == 6 and rank() == 0]
    ),
    "LBFGS": lambda: supervised(optimizer=torch.optim.LBFGS, batch_size=None, epochs=1),
}
RUNS = LIKE_ONE_PROCESS | {
    "BatchNorm": lambda: supervised(layers=[nn.BatchNorm1d(4), nn.Dropout()]),
    "BatchNorm resumed": lambda: resumed(
        lambda **settings: supervised(layers=[nn.BatchNorm1d(4), nn.Dropout()], **settings), "net"
    ),
    "one asks to stop": lambda: supervised(callbacks=[lambda _: rank() == 1]),
    "cd": generative,
    "pcd": lambda: generative(method="pcd", centered=True),
    "pcd resumed": lambda: resumed(generative, "rbm", method="pcd", centered=True),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    launcher += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    run_python(*launcher.split(), "-m", __name__, folder, GLOO_SOCKET_IFNAME="lo")
    return [mlfast.load(folder / str(process)) for process in range(2)]


def test_two_processes(results):
    first, second = results
    assert_identical(first, second)
    for name, run in LIKE_ONE_PROCESS.items():
        torch.testing.assert_close(first[name], run(), rtol=1e-8, atol=1e-8)
    assert len(first["arrays"][0]["loss"]) < 5
    assert len(first["one asks to stop"][0]["loss"]) == 1
    for name in ("BatchNorm", "pcd"):
        assert_identical(first[f"{name} resumed"], first[name])


def test_a_model_on_the_cpu_gets_gloo_on_a_machine_with_a_gpu():
    with (
        mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cuda")),
        mock.patch.object(dist, "is_torchelastic_launched", return_value=True),
        mock.patch.object(dist, "init_process_group") as start,
        mock.patch("atexit.register"),
    ):
        processes.join(nn.Linear(1, 1))
    start.assert_called_once_with("gloo")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    outcomes = {name: run() for name, run in RUNS.items()}
    with pytest.raises(ValueError, match="given different data"):
        supervised(lambda x, y: (x + rank(), y))
    with pytest.raises(ValueError, match="given different data"):
        supervised(lambda *data: DataLoader(StackDataset(*data), 9, sampler=range(rank(), 102, 2)))
    with pytest.raises(ValueError, match="given different data"):
        supervised(lambda x, y: StackDataset(x[rank() :: 2], y[rank() :: 2]))
    with pytest.raises(ValueError, match="pad them to one length"):
        processes.join(nn.Identity()).whole_batch(torch.ones(2, 1 + rank()), torch.ones(2))
    if rank() == 0:
        supervised(distributed=False)
    mlfast.save(outcomes, str(rank()))


def test_a_fit_lets_go_of_the_process_group(tmp_path):
    program = f"""
import sys, torch, torch.distributed as dist, mlfast
dist.init_process_group("gloo", "{(tmp_path / "store").as_uri()}", rank=0, world_size=1)
group, x = dist.group.WORLD, torch.randn(20, 5)
before = sys.getrefcount(group)
mlfast.Trainer(torch.nn.Linear(5, 2), progress=False).fit((x, x[:, 0] > 0))
print("references added:", sys.getrefcount(group) - before)
"""
    assert "references added: 0" in run_python("-c", program, GLOO_SOCKET_IFNAME="lo")
