"""`mlfast demo`: PCA, an RBM, a CNN and a frozen ResNet, each timed beside stock PyTorch."""

import copy
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
import typer

import mlfast
from mlfast import ops, plots
from mlfast.cli import datasets, stock
from mlfast.cli.datasets import Split
from mlfast.extras import require
from mlfast.models import CNN, RBM

_BATCH = 100
_COMPONENTS = 32
_PATCH_IMAGES = 10_000
_HIDDEN_UNITS, _RBM_UPDATES, _RBM_STEPS, _RBM_LR = 256, 1200, 10, 0.05
_CHAINS, _CHAIN_STEPS = 512, 200
_CHANNELS, _HIDDEN, _CLASSES, _MOST_EPOCHS = (32, 64), 128, 10, 30
_WARM_UP_ROWS = 2000
_RESNET_WIDTHS, _SERVED_IMAGES = (64, 64, 128, 128, 256, 256, 512, 512), (30, 3, 224, 224)


class _Row(NamedTuple):
    """One line of the report."""

    work: str
    metric: str
    ours: float
    theirs: float
    our_seconds: float
    their_seconds: float
    figures: Mapping[str, Callable[[], Any]]


def _timed[Result](work: Callable[..., Result], *args: Any, **kwargs: Any) -> tuple[Result, float]:
    start = time.perf_counter()
    return work(*args, **kwargs), time.perf_counter() - start


def _held_out(labelled: Split) -> tuple[Split, Split]:
    """Nine tenths of the rows, and the rest."""
    held, kept = torch.randperm(len(labelled.labels)).tensor_split([len(labelled.labels) // 10])
    images, labels = labelled
    return Split(images[kept], labels[kept]), Split(images[held], labels[held])


def _warm_up(train: Split) -> None:
    """Use each kernel once, which compiles it or loads it from the cache."""
    mlfast.PCA(_COMPONENTS).fit(train.images.flatten(1))  # whose solver depends on the table
    with mlfast.use_backend("numba"):
        ops.pca(torch.rand(_BATCH, 32, 16), 1)
        ops.linear_relu(torch.rand(_BATCH, _HIDDEN), torch.rand(_HIDDEN, _HIDDEN))
        RBM(4, 4).fit(torch.rand(2, 4), epochs=1, progress=False)
    few = Split(train.images[:_WARM_UP_ROWS], train.labels[:_WARM_UP_ROWS])
    model = CNN(tuple(few.images.shape[1:]), _CHANNELS, _HIDDEN, _CLASSES)
    # The algorithms depend on the sizes of the images and of the batches.
    mlfast.Trainer(model, epochs=1, batch_size=_BATCH, progress=False).fit(*_held_out(few))


def _pca(train: Split) -> Iterator[_Row]:
    pixels, shape = train.images.flatten(1), train.images.shape[1:]
    pca, our_seconds = _timed(mlfast.PCA(_COMPONENTS).fit, pixels)
    (variances, total), their_seconds = _timed(stock.pca, pixels, _COMPONENTS)
    figures = {
        "pca_variance": partial(plots.scree, pca.explained_variance_ratio_),
        "pca_components": partial(plots.images, pca.components_, shape, "Principal components"),
    }
    shares = float(pca.explained_variance_ratio_.sum()), float(variances.sum() / total)
    yield _Row(
        f"PCA, {_COMPONENTS} components",
        "variance explained",
        *shares,
        our_seconds,
        their_seconds,
        figures,
    )

    patches = F.unfold(train.images[:_PATCH_IMAGES], 4, stride=2).mT.contiguous()
    (_, our_variances, _), our_seconds = _timed(ops.pca, patches, 3)
    (variances, total), their_seconds = _timed(stock.pca, patches, 3)
    shares = float(our_variances.sum() / total.sum()), float(variances.sum() / total.sum())
    yield _Row(
        "PCA of each image's patches", "variance explained", *shares, our_seconds, their_seconds, {}
    )


def _rbm(train: Split, test: Split) -> Iterator[_Row]:
    data, held_out = ((split.images.flatten(1) > 0.5).float() for split in (train, test))
    ours, theirs = RBM(data.shape[1], _HIDDEN_UNITS), RBM(data.shape[1], _HIDDEN_UNITS)
    epochs = max(1, _RBM_UPDATES * _BATCH // len(data))
    settings = {"epochs": epochs, "batch_size": _BATCH, "lr": _RBM_LR, "steps": _RBM_STEPS}
    _, our_seconds = _timed(ours.fit, data, **settings)
    _, their_seconds = _timed(
        stock.train_rbm, data, *(p.detach() for p in theirs.parameters()), **settings
    )
    our_error, their_error = (
        float(F.mse_loss(rbm.reconstruct(held_out), held_out)) for rbm in (ours, theirs)
    )
    shape = train.images.shape[1:]
    figures = {"rbm_filters": partial(plots.images, ours.weight.T[:32], shape, "RBM filters")}
    work = f"RBM, {epochs} epochs of CD-{_RBM_STEPS}"
    yield _Row(
        work, "reconstruction error", our_error, their_error, our_seconds, their_seconds, figures
    )

    chains = (data[:_CHAINS], *(p.detach() for p in ours.parameters()), _CHAIN_STEPS)
    (samples, _), our_seconds = _timed(ops.gibbs, *chains)
    their_samples, their_seconds = _timed(stock.gibbs, *chains)
    figures = {"rbm_samples": partial(plots.images, samples[:32], shape, "RBM samples")}
    lit = float(samples.mean()), float(their_samples.mean())
    yield _Row(
        f"{_CHAINS} chains of {_CHAIN_STEPS} steps",
        "share of pixels on",
        *lit,
        our_seconds,
        their_seconds,
        figures,
    )


def _cnn(labelled: Split, test: Split) -> Iterator[_Row]:
    train, validation = _held_out(labelled)
    architecture = (tuple(train.images.shape[1:]), _CHANNELS, _HIDDEN, _CLASSES)
    theirs = stock.cnn(*architecture)
    torch.optim.Adam(theirs.parameters())  # the first optimiser imports for a second: time neither

    stopping = mlfast.EarlyStopping(patience=3, monitor="val_accuracy")
    trainer = mlfast.Trainer(
        CNN(*architecture), epochs=_MOST_EPOCHS, batch_size=_BATCH, early_stopping=stopping
    )
    history, our_seconds = _timed(trainer.fit, train, validation)
    _, their_seconds = _timed(
        stock.train_classifier, theirs, train, validation, history.epochs, _BATCH
    )
    accuracies = trainer.evaluate(test)["accuracy"], stock.accuracy(theirs, test, _BATCH)
    figures = {"cnn_learning_curves": history.plot}
    yield _Row(
        f"CNN, {history.epochs} epochs",
        "test accuracy",
        *accuracies,
        our_seconds,
        their_seconds,
        figures,
    )


def _frozen_resnet() -> Iterator[_Row]:
    model, images = stock.resnet(_RESNET_WIDTHS, 1000).eval(), torch.randn(_SERVED_IMAGES)
    contenders = [(mlfast.freeze(model), images)] + [
        (copy.deepcopy(model).to(memory_format=layout), images.contiguous(memory_format=layout))
        for layout in (torch.contiguous_format, torch.channels_last)
    ]
    first_calls = [_timed(stock.serve, network, x[:2])[1] for network, x in contenders]
    print(f"Capturing and compiling it took {first_calls[0]:.1f} s, not counted below")
    (ours, our_seconds), *eager = (_timed(stock.serve, *pair) for pair in contenders)
    theirs, their_seconds = min(eager, key=lambda result: result[1])
    largest = float(ours.max()), float(theirs.max())
    work = f"Frozen ResNet-18, {len(images)} calls"
    yield _Row(work, "largest logit", *largest, our_seconds, their_seconds, {})


def _draw_maps(train: Split, out: Path) -> None:
    scores = mlfast.PCA(_COMPONENTS).fit_transform(train.images.flatten(1))
    for kind in (mlfast.TSNE, mlfast.UMAP):
        print(f"Mapping the images with {kind.__name__}...", flush=True)
        figure = plots.projection(kind().fit_transform(scores), train.labels)
        figure.suptitle(f"{kind.__name__} of {len(scores):,} images")
        figure.savefig(out / f"map_{kind.__name__.lower()}.png")


def _print_report(rows: list[_Row]) -> None:
    print(f"\n{'':<52}{'mlfast':>19}{'stock PyTorch':>19}{'speed-up':>10}")
    for row in rows:
        print(
            f"{row.work:<30}{row.metric:<22}{row.ours:>9.4f}{row.our_seconds:>8.3f} s"
            f"{row.theirs:>9.4f}{row.their_seconds:>8.3f} s"
            f"{row.their_seconds / row.our_seconds:>9.1f}x"
        )


def demo(
    data: Annotated[
        datasets.Name, typer.Option(help="Only digits needs no download.")
    ] = datasets.Name.DIGITS,
    root: Annotated[Path, typer.Option(help="Where data sets are, or are downloaded to.")] = Path(
        "data"
    ),
    out: Annotated[Path | None, typer.Option(help="A folder to save plots and maps in.")] = None,
) -> None:
    """Fit PCA, train an RBM and a CNN, and serve a ResNet, each timed beside stock PyTorch."""
    try:
        if out is not None:
            require("matplotlib", "plots")
            out.mkdir(parents=True, exist_ok=True)
        train, test = datasets.load(data, root)
    except (datasets.UnavailableError, ModuleNotFoundError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from error

    shape = " x ".join(map(str, train.images.shape[1:]))
    print(f"{data}: {len(train.labels):,} training and {len(test.labels):,} test images of {shape}")
    print("Compiling kernels, or loading them from the cache... ", end="", flush=True)
    print(f"{_timed(_warm_up, train)[1]:.1f} s, not counted below")

    torch.manual_seed(0)
    rows: list[_Row] = []
    for title, stage in (
        ("Fitting the PCA", _pca(train)),
        ("Fitting the RBM", _rbm(train, test)),
        ("Fitting the CNN", _cnn(train, test)),
        ("Serving a ResNet-18 with random weights, one image at a time", _frozen_resnet()),
    ):
        print(f"{title}...", flush=True)
        rows += stage
    if out is not None:
        _draw_maps(train, out)
    _print_report(rows)

    if out is not None:
        for row in rows:
            for name, draw in row.figures.items():
                draw().savefig(out / f"{name}.png")
        print(f"\nPlots are in {out}")
