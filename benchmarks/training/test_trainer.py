import copy
import functools
import os

import pytest
import torch
import torch.nn.functional as F
from sklearn.neural_network import MLPClassifier
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import MNIST
from torchvision.transforms import ToTensor

from benchmarks.checks import same_progress
from benchmarks.race import OURS, race, same_values
from mlfast import Trainer, fuse
from mlfast.cli import stock
from mlfast.models import CNN, MLP, LogisticRegression


def loss_of(model, x, y):
    return F.cross_entropy(model(x), y)


def same_training(start, x, y, tolerance):
    """An `agree` for the last epoch's loss, and the trained function from rows to logits."""
    progress = same_progress(lambda model: loss_of(model, x, y), start, tolerance)

    def agree(ours, theirs):
        same_values(tolerance)(ours[0], theirs[0])
        progress(ours[1], theirs[1])

    return agree


def with_trainer(start, data, epochs, batch_size=100, **settings):
    model = copy.deepcopy(start)
    trainer = Trainer(model, epochs=epochs, batch_size=batch_size, progress=False, **settings)
    return trainer.fit(data)["loss"][-1], model.eval()


def plain_loop(start, batches, epochs, loss=loss_of, clip_norm=None):
    model = copy.deepcopy(start)
    optimizer = torch.optim.Adam(parameters := list(model.parameters()), fused=True)
    for _ in range(epochs):
        losses = []
        for x, y in batches():
            optimizer.zero_grad()
            (value := loss(model, x, y)).backward()
            if clip_norm is not None:
                nn.utils.clip_grad_norm_(parameters, clip_norm, foreach=True)
            optimizer.step()
            losses.append(value.detach())
    return torch.stack(losses).mean(), model.eval()


def tuned_loops(start, x, y, epochs, batch_size=100, clip_norm=None):
    def batches():
        for rows in torch.randperm(len(x)).split(batch_size):
            yield x.index_select(0, rows), y.index_select(0, rows)

    loop = functools.partial(plain_loop, start, batches, epochs, clip_norm=clip_norm)
    return {"torch": loop, "compiled": functools.partial(loop, torch.compile(loss_of))}


def stock_layers(model):
    """The same weights in torch's own modules."""
    if isinstance(model, CNN):
        channels, (hidden,), classes = map(model.config.get, ("channels", "hidden", "n_classes"))
        theirs = stock.cnn(model.input_shape, channels, hidden, classes)
        weights = [*model.state_dict().values()]
        # Ours flattens its maps with the channels last.
        weights[4] = weights[4].view(hidden, -1, channels[-1]).mT.flatten(1)
        theirs.load_state_dict(dict(zip(theirs.state_dict(), weights, strict=True)))
        return theirs
    if isinstance(model, MLP):
        return nn.Sequential(*model.layers)
    (linear := nn.Linear(model.in_features, model.out_features)).load_state_dict(model.state_dict())
    return linear


@pytest.fixture
def digits(mnist):
    return mnist[0].flatten(1) / 255, mnist[1]


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize(
    ("work", "hidden", "target"), [("logistic regression", (), 8), ("MLP 784-128-10", (128,), 3)]
)
def test_trainer_on_digits(benchmark, digits, work, hidden, target):
    model, epochs = MLP(784, hidden, 10) if hidden else LogisticRegression(784, 10), 5
    theirs = MLPClassifier(hidden, alpha=0, batch_size=100, max_iter=epochs)

    def logits(x):
        return torch.from_numpy(theirs.predict_proba(x.numpy())).clamp(min=1e-30).log()

    contenders = {
        OURS: lambda: with_trainer(model, digits, epochs),
        **tuned_loops(stock_layers(model), *digits, epochs),
        "scikit-learn": lambda: (theirs.fit(*map(torch.Tensor.numpy, digits)).loss_, logits),
    }
    work = f"{work}, MNIST, {epochs} epochs"
    agree = same_training(model, *digits, 0.3)
    race(benchmark, "training", work, contenders, agree, target=target, rounds=3)


def test_trainer_with_clipping_and_dropout(benchmark, digits):
    model = MLP(784, 128, 10, dropout=0.2)
    contenders = {
        OURS: lambda: with_trainer(model, digits, 3, clip_norm=1.0),
        **tuned_loops(stock_layers(model), *digits, 3, clip_norm=1.0),
    }
    work = "MLP 784-128-10 with clipping and dropout, MNIST, 3 epochs"
    race(
        benchmark,
        "training",
        work,
        contenders,
        same_training(model, *digits, 0.05),
        target=3,
        rounds=3,
    )


def test_trainer_with_convolutions(benchmark, digits):
    x, y = digits[0][:10_000].view(-1, 1, 28, 28), digits[1][:10_000]
    model = CNN((1, 28, 28), (32, 64), 128, 10)
    contenders = {
        OURS: lambda: with_trainer(model, (x, y), 1),
        **tuned_loops(stock_layers(model), x, y, 1),
    }
    work = "CNN 32-64-128, MNIST, 10,000 rows"
    agree = same_training(model, x, y, 0.3)
    race(benchmark, "training CNNs", work, contenders, agree, target=3, rounds=3)


def test_trainer_with_lenet(benchmark, digits):
    x, y = digits[0][:10_000].view(-1, 1, 28, 28), digits[1][:10_000]
    model = nn.Sequential(
        nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(),
        nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10),
    ).to(memory_format=torch.channels_last)  # fmt: skip
    contenders = {OURS: lambda: with_trainer(fuse(model), (x, y), 1), **tuned_loops(model, x, y, 1)}
    work = "LeNet-5 through fuse, MNIST, 10,000 rows"
    agree = same_training(model, x, y, 0.3)
    race(benchmark, "training CNNs", work, contenders, agree, target=2, rounds=3)


def test_trainer_without_a_kernel(benchmark, digits):
    model = nn.Sequential(nn.Linear(784, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 10))
    contenders = {OURS: lambda: with_trainer(model, digits, 2), **tuned_loops(model, *digits, 2)}
    work = "MLP with LayerNorm and GELU, MNIST, 2 epochs"
    race(benchmark, "training", work, contenders, same_training(model, *digits, 0.1), target=0.97)


@pytest.mark.parametrize(
    ("rows", "widths", "batch_size"),
    [
        (5_000, (20, 32, 32, 3), 1),
        (100_000, (54, 256, 128, 7), 256),
        (10_240, (3072, 1024, 512, 100), 128),
        (102_400, (300, 20), 2048),
    ],
)
def test_trainer_on_dense_tables(benchmark, rows, widths, batch_size):
    x, model = torch.randn(rows, widths[0]), MLP(widths[0], widths[1:-1], widths[-1])
    y = x[:, : widths[-1]].argmax(1)
    contenders = {
        OURS: lambda: with_trainer(model, (x, y), 1, batch_size),
        **tuned_loops(stock_layers(model), x, y, 1, batch_size),
    }
    work = f"MLP {'-'.join(map(str, widths))}, {rows:,} random rows, batch {batch_size:,}"
    race(benchmark, "training", work, contenders, same_training(model, x, y, 0.2), rounds=3)


def test_trainer_against_the_textbook(benchmark, digits):
    loader = DataLoader(MNIST(os.environ["MLFAST_DATA"], transform=ToTensor()), 100, shuffle=True)
    model = MLP(784, 128, 10)
    theirs = nn.Sequential(nn.Flatten(), *model.layers)
    contenders = {
        OURS: lambda: with_trainer(model, loader, 1),
        "the textbook loop": lambda: plain_loop(theirs, lambda: loader, 1),
    }
    work = "MLP 784-128-10 from a DataLoader with ToTensor, 1 epoch"
    race(benchmark, "training", work, contenders, same_training(model, *digits, 0.1), rounds=3)
