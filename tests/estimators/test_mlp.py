import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import mlfast
from mlfast import MLPClassifier, MLPRegressor
from mlfast.preprocessing import TablePreprocessor
from tests.backends import launches, on_backend, thread_count

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RANDOM = np.random.RandomState(0)
X = RANDOM.randn(230, 9) * (RANDOM.rand(230, 9) < 0.6)
WEIGHTS = RANDOM.randint(4, size=230) / 2
TASKS = {
    "binary": (MLPClassifier, np.where(X[:, 0] > 0, "yes", "no")),
    "classes": (MLPClassifier, 10 * X[:, :4].argmax(1) - 7),
    "labels": (MLPClassifier, (X[:, :3] > 0).astype(int)),
    "value": (MLPRegressor, X[:, 0] * X[:, 1]),
    "values": (MLPRegressor, X @ RANDOM.randn(9, 19)),
}
SETTINGS = {
    "adam": {},
    "tanh": {"activation": "tanh", "alpha": 1.0, "beta_1": 0.5, "epsilon": 1e-3},
    "nesterov": {"solver": "sgd", "activation": "logistic", "shuffle": False},
    "invscaling": {"solver": "sgd", "learning_rate": "invscaling", "nesterovs_momentum": False},
    "adaptive": {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.1, "n_iter_no_change": 1},
    "no change": {"activation": "identity", "tol": 0.02, "n_iter_no_change": 3, "alpha": 0},
    "early stopping": {"early_stopping": True, "n_iter_no_change": 3, "validation_fraction": 0.3},
}


def pair(kind, **settings):
    usual = {"hidden_layer_sizes": (17, 5), "max_iter": 25, "batch_size": 64, "random_state": 1}
    settings = usual | {"learning_rate_init": 0.01} | settings
    return kind(**settings), getattr(neural_network, kind.__name__)(**settings)


def assert_same(ours, theirs, tolerance=1e-6):
    for name, expected in vars(theirs).items():
        if name in ("coefs_", "intercepts_"):
            for found, wanted in zip(getattr(ours, name), expected, strict=True):
                np.testing.assert_allclose(found, wanted, atol=tolerance)
        elif name in ("classes_", "out_activation_") or expected is None:
            assert np.array_equal(getattr(ours, name, None), expected), name
        elif name.endswith("_"):
            assert getattr(ours, name) == pytest.approx(expected, rel=tolerance), name
    if isinstance(ours, MLPRegressor):
        np.testing.assert_allclose(ours.predict(X), theirs.predict(X), tolerance, 10 * tolerance)
    else:
        np.testing.assert_array_equal(ours.predict(X), theirs.predict(X), strict=True)
        np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=tolerance)
        np.testing.assert_allclose(np.exp(ours.predict_log_proba(X)), ours.predict_proba(X))


@pytest.mark.parametrize("backend", [pytest.param("numba", marks=pytest.mark.kernel), "reference"])
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("task", TASKS)
def test_takes_scikit_learns_steps(task, settings, backend):
    kind, y = TASKS[task]
    ours, theirs = pair(kind, **SETTINGS[settings])
    with on_backend(backend):
        ours.fit(X, y, WEIGHTS)
    assert_same(ours, theirs.fit(X, y, WEIGHTS))


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_counts(solver):
    ours, theirs = pair(MLPRegressor, loss="poisson", solver=solver, max_iter=8)
    y = np.exp(X[:, :2]).round()
    assert_same(ours.fit(X, y), theirs.fit(X, y))
    with pytest.raises(ValueError, match="must not be negative"):
        ours.fit(X, y - 1)


@pytest.mark.parametrize("form", [np.asarray, sparse.csc_matrix])
@pytest.mark.parametrize("task", ["binary", "classes", "labels", "value"])
def test_lbfgs(task, form):
    kind, y = TASKS[task]
    x, y, weights = (np.concatenate([array] * 3) for array in (X, y, WEIGHTS))
    ours, theirs = pair(kind, solver="lbfgs", max_iter=8, alpha=0.5)
    with pytest.warns(ConvergenceWarning, match="lbfgs"):
        ours.fit(form(x), y, weights)
    assert_same(ours, theirs.fit(x, y, weights))
    assert not hasattr(ours, "partial_fit")


@pytest.mark.parametrize("most_values", [1, 1300, 10**6])
def test_sparse_rows_are_never_all_dense(most_values, monkeypatch):
    monkeypatch.setattr("mlfast.estimators.mlp.problem._MOST_DENSE_VALUES", most_values)
    (ours, theirs), y = pair(MLPClassifier, early_stopping=True), TASKS["classes"][1]
    with launches() as kernels:
        ours.fit(sparse.coo_array(X), y)
    assert ("_take_steps" in kernels) == (most_values > 1)
    assert_same(ours, theirs.fit(X, y))
    np.testing.assert_allclose(ours.predict_proba(sparse.csr_array(X)), ours.predict_proba(X))


@pytest.mark.parametrize("settings", ["adam", "invscaling"])
def test_partial_fit_and_warm_start(settings):
    y = TASKS["classes"][1]
    ours, theirs = pair(MLPClassifier, **SETTINGS[settings], batch_size="auto")
    for model in (ours, theirs):
        for rows in np.array_split(y.argsort(), 5):
            model.partial_fit(X[rows], y[rows], classes=np.unique(y))
    assert_same(ours, theirs)
    for model in (ours, theirs):
        model.set_params(warm_start=True, max_iter=4).fit(X, y)
    assert_same(ours, theirs)


def test_float32_stays_so_at_any_thread_count():
    (ours, theirs), x = pair(MLPRegressor, hidden_layer_sizes=800, max_iter=3), X.astype("f4")
    with thread_count(1):
        alone = copy.deepcopy(ours.fit(x, x[:, 0]))
    with thread_count(5):
        assert ours.fit(x, x[:, 0]).loss_curve_ == alone.loss_curve_
    assert ours.predict(x).dtype == ours.coefs_[0].dtype == np.float32
    assert ours.loss_curve_ == pytest.approx(theirs.fit(x, x[:, 0]).loss_curve_, rel=1e-3)


@pytest.mark.parametrize("backend", ["numba", "reference"])
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_torchs_modes_make_no_difference(mode, backend):
    ours, theirs = pair(MLPRegressor, max_iter=2, batch_size=np.int64(50))
    with mode(), on_backend(backend):
        assert_same(ours.fit(X, X[:, 0]), theirs.fit(X, X[:, 0]))


def test_a_batch_without_weight_is_harmless():
    model = MLPRegressor(batch_size=10, shuffle=False, max_iter=2)
    assert np.isfinite(model.fit(X, X[:, 0], np.arange(230) > 50).loss_)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"activation": "gelu"}, (X, X[:, 0] > 0), "'activation' parameter"),
        ({"hidden_layer_sizes": (4, 0)}, (X, X[:, 0] > 0), "hidden_layer_sizes must be"),
        ({}, (X[:, :3], X[:, 0]), "Unknown label type"),
        ({}, (X[:, :3] * np.nan, X[:, 0] > 0), "NaN"),
        ({}, (X[:, :3], X[:, 0] > 0, -WEIGHTS), "must not be negative"),
        ({"solver": "sgd"}, (1e300 * X[:, :3], X[:, 0] > 0), "non-finite"),
        ({"warm_start": True}, (X, X[:, 0] > 0), "same classes"),
        ({"warm_start": True, "hidden_layer_sizes": 3}, (X, TASKS["binary"][1]), "other hidden"),
    ],
)
def test_a_failed_fit_changes_nothing(settings, arguments, message):
    model = MLPClassifier(max_iter=3).fit(X, TASKS["binary"][1]).set_params(**settings)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        model.fit(*arguments)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_scikit_learns_checks(kind):
    assert kind().get_params() == getattr(neural_network, kind.__name__)().get_params()
    check_estimator(kind(max_iter=100), on_skip=None)


def test_a_pipeline_is_saved_whole(tmp_path):
    frame, y = pd.DataFrame(X[:, :3], columns=list("abc")).assign(kind="u"), TASKS["binary"][1]
    pipeline = make_pipeline(TablePreprocessor(), "passthrough", MLPClassifier(random_state=0))
    mlfast.save(pipeline.fit(frame, pd.Series(y)), tmp_path / "model")
    loaded = mlfast.load(tmp_path / "model")
    assert list(loaded.named_steps) == list(pipeline.named_steps)
    assert loaded.predict(frame).tolist() == pipeline.predict(frame).tolist()
    for model in (pipeline, loaded):
        model[-1].partial_fit(model[:-1].transform(frame), y)
    np.testing.assert_array_equal(loaded.predict_proba(frame), pipeline.predict_proba(frame))
    with pytest.raises(TypeError, match=r"Pipeline\.steps\.ridge: it holds a sklearn"):
        mlfast.save(make_pipeline(Ridge()), tmp_path / "model")
