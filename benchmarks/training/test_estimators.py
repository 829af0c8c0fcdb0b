"""The same seed gives both libraries the same steps, so they must reach the same scores."""

import os

import numpy as np
import pandas as pd
import pytest
from sklearn import neural_network
from sklearn.model_selection import GridSearchCV

import mlfast
from benchmarks.race import OURS, race, same_values
from mlfast.preprocessing import TablePreprocessor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def race_libraries(benchmark, work, run, tolerance, target=None):
    contenders = {OURS: lambda: run(mlfast), "scikit-learn": lambda: run(neural_network)}
    agree = same_values(tolerance)
    race(benchmark, "estimators", work, contenders, agree, target=target, rounds=3)


def loss_and_score(model, x, y):
    """Scoring is timed too, so it takes few rows."""
    return model.fit(x, y).loss_, model.score(x[:2000], y[:2000])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_classifier_on_digits(benchmark, mnist, dtype):
    x, y = (mnist[0].flatten(1) / 255).numpy().astype(dtype), mnist[1].numpy()

    def run(library):
        return loss_and_score(library.MLPClassifier((128,), max_iter=20, random_state=0), x, y)

    race_libraries(benchmark, f"MLPClassifier((128,)), MNIST as {dtype}, 20 epochs", run, 0.02, 4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_regressor(benchmark, dtype):
    x = np.random.RandomState(0).randn(100_000, 50).astype(dtype)
    y = np.sin(x[:, :5]).sum(1) + x[:, 5] * x[:, 6]

    def run(library):
        return loss_and_score(library.MLPRegressor(max_iter=10, random_state=0), x, y)

    race_libraries(benchmark, f"MLPRegressor(), 100,000 × 50 as {dtype}, 10 epochs", run, 0.02, 4)


@pytest.fixture
def penguins():
    if "MLFAST_DATA" not in os.environ:
        pytest.skip("set MLFAST_DATA to the folder that holds penguins-raw.csv")
    table = pd.read_csv(f"{os.environ['MLFAST_DATA']}/penguins-raw.csv")
    features = table.filter(regex="Culmen|Flipper|Body Mass|Delta|Sex|Island")
    return np.asarray(TablePreprocessor().fit_transform(features), float), table[
        "Species"
    ].to_numpy()


def test_grid_search(benchmark, penguins):
    grid = {"hidden_layer_sizes": [(8,), (32,), (32, 16)], "alpha": [1e-4, 1e-2]}

    def run(library):
        search = GridSearchCV(library.MLPClassifier(random_state=0), grid).fit(*penguins)
        return search.cv_results_["mean_test_score"], search.best_estimator_.loss_

    race_libraries(benchmark, "grid search, 6 MLPs × 5 folds, penguins", run, 1e-3, 5)


def test_lbfgs(benchmark, mnist):
    x, y = (mnist[0][:5000].flatten(1).double() / 255).numpy(), mnist[1][:5000].numpy()

    def run(library):
        model = library.MLPClassifier((32,), solver="lbfgs", max_iter=20, random_state=0)
        return loss_and_score(model, x, y)

    race_libraries(benchmark, "MLPClassifier((32,)) by L-BFGS, 5,000 digits", run, 0.02)
