"""Files of every format version still open. Run as a module, this writes what is missing.

A file that has been released is never written again.
"""

import importlib
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.pipeline import make_pipeline
from torch import nn

import mlfast
from mlfast import models
from mlfast import preprocessing as pre
from mlfast.storage.files import FORMAT_VERSION
from mlfast.storage.objects import PACKAGES
from tests.training.helpers import quiet

FOLDER = Path(__file__).parent
VERSIONS = range(1, FORMAT_VERSION + 1)

X = np.random.RandomState(0).rand(12, 4)
ROWS, IMAGES = torch.from_numpy(X).float(), torch.from_numpy(X).float().view(3, 1, 4, 4)
FRAME = pd.DataFrame(
    {"size": X[:, 0], "kind": list("abc") * 4, "day": pd.date_range("2020-01-01", periods=12)}
)
TEXTS = ["the cat sat", "a dog sat down", "नमस्ते दुनिया"]


def cnn():
    return models.CNN((1, 4, 4), (2,), 3, 2, pool="avg")


def regressor():
    return mlfast.MLPRegressor(hidden_layer_sizes=3, tol=1)


#: How to make each object, and its input.
CASES = {
    "LogisticRegression": (lambda: models.LogisticRegression(4, 2), ROWS),
    "MLP": (lambda: models.MLP(4, (3,), 2, activation="sigmoid"), ROWS),
    "CNN": (cnn, IMAGES),
    "Transfer": (lambda: models.transfer(cnn(), 3), IMAGES),
    "RBM": (lambda: models.RBM(4, 3), ROWS),
    "TextClassifier": (
        lambda: models.TextClassifier(9, 2, pad_id=0, embedding_dim=3, channels=2),
        torch.tensor([[2, 5, 8, 0]]),
    ),
    "PCAProjection": (lambda: mlfast.PCA(2).fit(ROWS).to_module(), ROWS),
    "PCA": (lambda: mlfast.PCA(2, whiten=True).fit(X), X),
    "PCA, streamed": (lambda: mlfast.PCA(2).partial_fit(X), X),
    "KernelPCA": (lambda: mlfast.KernelPCA(2, kernel="rbf").fit(X), X),
    "TSNE": (lambda: mlfast.TSNE(perplexity=3).fit(X), X + 0.1),
    "UMAP": (lambda: mlfast.UMAP(4).fit(X), X + 0.1),
    "MLPClassifier": (lambda: mlfast.MLPClassifier(3, tol=1).fit(X, FRAME["kind"]), X),
    "Pipeline": (lambda: make_pipeline(mlfast.PCA(2), regressor()).fit(X, X[:, 0]), X),
    "MLPRegressor": (lambda: regressor().fit(X, X[:, :2]), X),
    "BernoulliRBM": (lambda: mlfast.BernoulliRBM(2, batch_size=2).fit(X), X),
    **{
        kind.__name__: (lambda kind=kind: kind().fit(X), X)
        for kind in (
            pre.StandardScaler,
            pre.MinMaxScaler,
            pre.Imputer,
            pre.IQRFilter,
            pre.ConstantFilter,
        )
    },
    "CategoricalEncoder": (lambda: pre.CategoricalEncoder().fit(FRAME[["kind"]]), FRAME[["kind"]]),
    "TablePreprocessor": (lambda: pre.TablePreprocessor().fit(FRAME), FRAME),
    "ImagePreprocessor": (
        lambda: pre.ImagePreprocessor().fit((255 * IMAGES).byte()),
        (255 * IMAGES).byte(),
    ),
    "WordTokenizer": (lambda: pre.WordTokenizer().fit(TEXTS), TEXTS),
    "SubwordTokenizer": (lambda: pre.SubwordTokenizer(283).fit(TEXTS), TEXTS),
}


def apply(saved, x):
    if isinstance(saved, nn.Module):
        out = saved.eval()(x).detach()
    elif hasattr(saved, "predict"):
        out = [np.ravel(getattr(saved, "predict_proba", saved.predict)(x))]
    else:
        out = saved.transform(x)
    return np.concatenate([np.asarray(row, float) for row in out])


def saved_objects(version):
    """Classes that came later within a version are in files of their own."""
    files = FOLDER.glob(f"objects_{version}[._]*")
    return {name: entry for file in files for name, entry in mlfast.load(file).items()}


def train(checkpoint, epochs):
    model = models.MLP(4, 3, 2)
    stopping = mlfast.EarlyStopping(9)
    quiet(model, epochs=epochs, early_stopping=stopping, checkpoint=checkpoint).fit(
        (ROWS, torch.arange(12) % 2)
    )
    return model.state_dict()


@pytest.mark.parametrize("version", VERSIONS)
def test_objects_compute_what_they_did_when_saved(version):
    for name, (saved, expected) in saved_objects(version).items():
        np.testing.assert_allclose(apply(saved, CASES[name][1]), expected, 1e-5, 1e-5, err_msg=name)


@pytest.mark.parametrize("version", VERSIONS)
def test_checkpoints_resume(version, tmp_path):
    shutil.copy(FOLDER / f"checkpoint_{version}.safetensors", tmp_path / "run")
    before = mlfast.load(tmp_path / "run")["standings"]["history"]["loss"]
    train(tmp_path / "run", epochs=3)
    assert mlfast.load(tmp_path / "run")["standings"]["history"]["loss"][:-1] == before


def test_the_present_file_has_every_class_that_is_saved():
    saved = saved_objects(FORMAT_VERSION)
    packages = map(importlib.import_module, PACKAGES)
    public = {name for p in packages for name in p.__all__ if isinstance(getattr(p, name), type)}
    layers_and_data = {"ConvReLU1d", "ConvReLU2d", "LinearReLU", "TextDataset"}
    kinds = {type(value).__name__ for value, _ in saved.values()}
    assert kinds == public - layers_and_data | {"Pipeline"}


if __name__ == "__main__":
    saved = saved_objects(FORMAT_VERSION)
    objects = {name: make() for name, (make, _) in CASES.items() if name not in saved}
    for value in objects.values():
        for parameter in value.parameters() if isinstance(value, nn.Module) else ():
            nn.init.normal_(parameter)
    content = {name: (value, apply(value, CASES[name][1])) for name, value in objects.items()}
    if content:
        suffix = f"_{next(iter(content)).lower()}" if saved else ""
        mlfast.save(content, FOLDER / f"objects_{FORMAT_VERSION}{suffix}.safetensors")
    if not (checkpoint := FOLDER / f"checkpoint_{FORMAT_VERSION}.safetensors").exists():
        train(checkpoint, epochs=2)
