import copy

import pytest
import torch
from sklearn import neural_network

import mlfast
from benchmarks.race import OURS, race, same_values
from mlfast.cli import stock
from mlfast.models import RBM


@pytest.mark.parametrize(
    ("work", "is_grey", "rows", "steps", "target"),
    [
        ("CD-1 epoch", False, 60_000, 1, 4),
        ("CD-1 epoch on grey values", True, 60_000, 1, 3),
        ("CD-25, 6,400 rows", False, 6_400, 25, None),
    ],
)
def test_rbm_fit(benchmark, mnist, binary_mnist, work, is_grey, rows, steps, target):
    data, start = (mnist[0].flatten(1) / 255 if is_grey else binary_mnist)[:rows], RBM(784, 256)
    settings = {"epochs": 1, "batch_size": 64, "lr": 0.05, "steps": steps}
    start.fit(data, **settings, progress=False)

    def trained(train):
        train(rbm := copy.deepcopy(start))
        return (rbm.reconstruct(data[:500]) - data[:500]).square().mean()

    contenders = {
        OURS: lambda: trained(lambda rbm: rbm.fit(data, **settings, progress=False)),
        "torch": lambda: trained(
            lambda rbm: stock.train_rbm(data, *map(torch.detach, rbm.parameters()), **settings)
        ),
    }
    race(
        benchmark,
        "rbm",
        f"RBM.fit, 784×256, {work}",
        contenders,
        same_values(0.1),
        target=target,
        rounds=3,
    )


def test_rbm_estimator(benchmark, binary_mnist):
    X = binary_mnist[:10_000].numpy()

    def fitted(kind):
        return lambda: float(kind(n_iter=1, random_state=0).fit(X).components_.std())

    contenders = {
        OURS: fitted(mlfast.BernoulliRBM),
        "scikit-learn": fitted(neural_network.BernoulliRBM),
    }
    race(
        benchmark,
        "rbm",
        "BernoulliRBM.fit, 10,000 rows",
        contenders,
        same_values(0.2),
        target=8,
        rounds=3,
    )
