import inspect
import pickle
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from scipy.spatial.distance import cdist
from sklearn import manifold
from sklearn.datasets import load_digits, make_blobs, make_swiss_roll
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch.utils.data import DataLoader

import mlfast
from mlfast import TSNE, UMAP
from mlfast.kernels.cpu.program import Program
from tests.backends import launches, thread_count

DIGITS, LABELS = load_digits(return_X_y=True)
BLOBS, BLOB_LABELS = make_blobs(300, 12, centers=4, random_state=0)


@pytest.fixture(params=[TSNE, UMAP], ids=["TSNE", "UMAP"])
def kind(request):
    return request.param


def purity(points, labels):
    """The share of each point's 10 nearest others that have its label."""
    assert np.isfinite(points).all()
    nearest = cdist(points, points).argsort(1)[:, 1:11]
    return (labels[nearest] == labels[:, None]).mean()


def documents(n=400, words=3000):
    """Sparse counts on four topics."""
    random, topics = np.random.default_rng(0), np.arange(n) % 4
    columns = random.integers(60, size=(n, 20)) + 700 * topics[:, None]
    entries = np.ones(columns.size), (np.repeat(np.arange(n), 20), columns.ravel())
    return scipy.sparse.csr_array(entries, (n, words)), topics


@parametrize_with_checks([TSNE(perplexity=2, max_iter=250), UMAP(3, n_epochs=5)])
def test_scikit_learn_protocol(estimator, check):
    check(estimator)


def test_tsne_has_the_parameters_of_scikit_learn():
    ours, theirs = (inspect.signature(kind).parameters for kind in (TSNE, manifold.TSNE))
    assert list(ours) == list(theirs)
    changed = {name for name in ours if ours[name].default != theirs[name].default}
    assert changed == {"max_iter", "verbose"}


def test_tsne_of_the_digits_is_as_good_as_its_peers():
    with launches() as names:
        tsne = TSNE().fit(DIGITS)
    assert {"_sweep_block", "_weigh_rows", "_repel_leaves", "_attract_rows"} <= set(names)
    assert 0.72 < tsne.kl_divergence_ < 0.765  # openTSNE reaches 0.75
    assert purity(tsne.embedding_, LABELS) > 0.975
    assert (tsne.n_iter_, tsne.learning_rate_) == (750, 50)


def test_umap_of_the_digits_is_as_good_as_its_peer():
    with launches() as names:
        umap = UMAP().fit(DIGITS)
    assert {"_recur", "_play_match"} <= set(names)
    assert manifold.trustworthiness(DIGITS, umap.embedding_) > 0.985
    assert purity(umap.embedding_, LABELS) > 0.97
    assert (umap._a, umap._b) == pytest.approx((1.577, 0.895), abs=1e-3)
    graph, pairs = umap.graph_.toarray(), cdist(DIGITS, DIGITS) + 1e9 * np.eye(len(DIGITS))
    assert (graph == graph.T).all()
    np.testing.assert_allclose(graph[np.arange(len(graph)), pairs.argmin(1)], 1, 1e-6)


def test_the_exact_divergence_is_that_of_the_picture():
    tsne = TSNE(method="exact", perplexity=10).fit(BLOBS[:80])
    affinities = pytest.importorskip("sklearn.manifold._t_sne")._joint_probabilities
    pairs = np.triu_indices(80, 1)
    p = affinities(cdist(BLOBS[:80], BLOBS[:80], "sqeuclidean"), 10, 0)
    q = 1 / (1 + cdist(tsne.embedding_, tsne.embedding_, "sqeuclidean")[pairs])
    assert tsne.kl_divergence_ == pytest.approx(2 * p @ np.log(p * 2 * q.sum() / q), 1e-3)


@pytest.mark.parametrize("n", [1500, 11_000], ids=["directly", "through groups"])
def test_the_spectral_start_unrolls_each_piece(n):
    roll, along = make_swiss_roll(n, random_state=0)
    start = UMAP(n_epochs=0).fit_transform(np.concatenate((roll, roll + 200)))
    for piece in np.split(start, 2):
        assert abs(np.corrcoef(piece[:, 0], along)[0, 1]) > 0.95


def test_one_seed_gives_the_same_bits_on_any_number_of_threads(kind):
    x = np.float32(make_blobs(4200, 9, centers=6, cluster_std=3, random_state=0)[0])
    steps = {"max_iter": 260} if kind is TSNE else {"n_epochs": 20}
    with thread_count(1):
        expected = kind(random_state=3, **steps).fit_transform(x)
    with thread_count(3):
        np.testing.assert_array_equal(kind(random_state=3, **steps).fit_transform(x), expected)


def test_seeds(kind):
    first, again, other = (kind(random_state=s).fit_transform(BLOBS) for s in (None, None, 1))
    assert (first == again).all()
    assert (first != other).any()


def test_new_rows_land_among_their_kind(kind):
    pipeline = make_pipeline(mlfast.PCA(30), kind(), KNeighborsClassifier())
    assert pipeline.fit(DIGITS[::2], LABELS[::2]).score(DIGITS[1::2], LABELS[1::2]) > 0.95


HARD = {
    "far from 0": lambda x: np.float32(x + 1e4),
    "tiny": lambda x: np.float32(x * 1e-25),
    "huge": lambda x: np.float32(x * 1e25),
    "constant columns": lambda x: np.c_[np.zeros(len(x)), x, np.full(len(x), 14.62)],
    "pieces far apart": lambda x: x + 1e9 * BLOB_LABELS[:, None] ** 2,
    "an outlier": lambda x: np.r_[x[:-1], np.full((1, x.shape[1]), 1e12)],
    "one column": lambda x: x[:, :1] + 100 * BLOB_LABELS[:, None],
}


@pytest.mark.parametrize("name", HARD)
def test_hard_tables_give_a_sensible_picture(kind, name):
    points = kind().fit_transform(HARD[name](BLOBS))
    assert purity(points, BLOB_LABELS) > 0.98
    assert len(np.unique(points, axis=0)) == len(points)


def test_copies_share_the_point_of_their_row(kind):
    rows = np.r_[np.arange(len(BLOBS)), [7] * 500, [8, 9]]
    np.testing.assert_array_equal(
        kind().fit_transform(BLOBS[rows]), kind().fit_transform(BLOBS)[rows]
    )


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_few_distinct_rows(kind, count):
    points = kind().fit_transform(BLOBS[np.arange(100) % count])
    assert np.isfinite(points).all()
    assert len(np.unique(points, axis=0)) == count


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_sparse_tables_stay_sparse(kind, metric, tmp_path):
    x, topics = documents()
    with launches() as names:
        fitted = kind(metric=metric).fit(x[:300])
    assert "_search_row" in names
    mlfast.save(fitted, tmp_path / "map")
    points = mlfast.load(tmp_path / "map").transform(x)
    assert purity(points, topics) > 0.98
    np.testing.assert_array_equal(points[:300], fitted.embedding_)
    np.testing.assert_array_equal(fitted.transform(x.toarray()), points)


def test_a_hub_with_tied_edges_flings_no_point_away():
    x = scipy.sparse.vstack((np.zeros((1, 900)), scipy.sparse.eye_array(900)))
    points = UMAP(40).fit_transform(x)
    radii = np.linalg.norm(points - np.median(points, 0), axis=1)
    assert radii.max() < 3 * np.median(radii)


def test_cosine_ignores_the_rows_lengths(kind):
    x = BLOBS * np.exp(5 * np.random.default_rng(0).standard_normal((len(BLOBS), 1)))
    assert purity(kind(metric="cosine").fit_transform(x), BLOB_LABELS) > 0.98


def test_all_kinds_of_input_give_the_same_picture(kind):
    x = np.round(BLOBS[:60] * 3)
    expected, tensor = kind().fit_transform(x), torch.from_numpy(x)
    frame = pd.DataFrame(x).add_prefix("x")
    for given in (frame, x.tolist(), x.astype(int), x.copy("F"), scipy.sparse.csc_matrix(x)):
        np.testing.assert_array_equal(kind().fit_transform(given), expected)
    for given in (tensor.clone().requires_grad_(), DataLoader(tensor, 7)):
        torch.testing.assert_close(kind().fit_transform(given), torch.from_numpy(expected))
    names = kind().set_output(transform="pandas").fit_transform(frame).columns
    assert list(names) == [f"{kind.__name__.lower()}{axis}" for axis in range(2)]


@pytest.mark.gpu
def test_cuda_tensors_come_back_on_their_device(kind):
    x = torch.from_numpy(BLOBS).float()
    fitted = kind().fit(x.cuda())
    torch.testing.assert_close(fitted.embedding_, kind().fit_transform(x).cuda())
    assert fitted.transform(x.cuda() + 0.1).is_cuda


def test_the_fit_keeps_its_own_copy_and_pickles(kind):
    x = BLOBS.copy()
    fitted = kind(n_components=3, init=BLOBS[:, :3]).fit(x)
    x[:] = 0
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(fitted)).transform(BLOBS), fitted.embedding_
    )
    assert purity(fitted.embedding_, BLOB_LABELS) > 0.98


def test_ctrl_c_leaves_the_last_fit(kind):
    fitted, run, calls = kind().fit(BLOBS), Program.run, iter(range(1000))
    before = fitted.embedding_.copy()

    def interrupted(*arguments):
        if next(calls) == 70:
            raise KeyboardInterrupt
        run(*arguments)

    with mock.patch.object(Program, "run", interrupted), pytest.raises(KeyboardInterrupt):
        fitted.fit(BLOBS[:100, :5])
    np.testing.assert_array_equal(fitted.transform(BLOBS), before)


def test_progress_is_shown_when_asked_for(kind, capsys):
    kind().fit(BLOBS)
    assert not capsys.readouterr().err
    kind(verbose=True).fit(BLOBS)
    assert "300/300" in capsys.readouterr().err


def test_tsne_stops_when_the_gradient_is_short():
    assert TSNE(min_grad_norm=1).fit(BLOBS).n_iter_ == 300


@pytest.mark.parametrize(
    ("estimator", "x", "message"),
    [
        (TSNE(), BLOBS[:30], r"perplexity \(30.0\) must be less than n_samples \(30\)"),
        (UMAP(), BLOBS[:14], r"n_neighbors \(15\) must be at most n_samples \(14\)"),
        (TSNE(4), BLOBS, "at most 3 unless method='exact'"),
        (TSNE(metric="precomputed"), BLOBS, "'metric' parameter of TSNE must be"),
        (UMAP(min_dist=2), BLOBS, r"min_dist \(2\) must be at most spread"),
        (UMAP(init=BLOBS), BLOBS, r"init must have shape \(300, 2\)"),
        (UMAP(), np.where(np.arange(300)[:, None] == 41, np.nan, BLOBS), "NaN or inf in row 41"),
        (TSNE(), BLOBS * 1e200, "largest magnitude in X"),
        (UMAP(learning_rate=1e39), BLOBS, "lower learning_rate"),
    ],
)
def test_errors_name_the_cause(estimator, x, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(x)
