import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from sklearn import decomposition
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch.utils.data import DataLoader, TensorDataset

from mlfast import PCA, load, save
from mlfast.nn import PCAProjection
from tests.backends import launches, run_python

ATTRIBUTES = (
    "components_", "explained_variance_", "explained_variance_ratio_", "singular_values_", "mean_",
    "noise_variance_", "n_components_", "n_samples_", "n_features_in_",
)  # fmt: skip
SOLVERS = ["auto", "full", "covariance_eigh", "arpack", "randomized"]
TALL, WIDE, LARGE_WIDE = (200, 12), (10, 40), (260, 300)


def table(rows=200, columns=12):
    random = np.random.default_rng(0)
    spreads = 1 + 20 / np.arange(1, columns + 1)
    return random.normal(size=(rows, columns)) * spreads + 3


def assert_same_fit(ours, theirs, tolerance=1e-7):
    for name in ATTRIBUTES:
        expected = np.asarray(getattr(theirs, name))
        np.testing.assert_allclose(
            getattr(ours, name),
            expected,
            atol=tolerance * np.abs(expected).max(initial=1e-3),
            err_msg=name,
        )


def exact(X, **settings):
    return decomposition.PCA(**settings, svd_solver="full").fit(X)


@parametrize_with_checks([PCA(), PCA(2, whiten=True, standardize=True)])
def test_scikit_learn_protocol(estimator, check):
    check(estimator)


def test_takes_every_parameter_of_scikit_learns():
    assert decomposition.PCA().get_params().items() <= PCA().get_params().items()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [TALL, WIDE, LARGE_WIDE, (400, 150)], ids=str)
@pytest.mark.parametrize(
    "settings", [{"n_components": 4}, {"n_components": 0.8, "whiten": True}], ids=str
)
def test_matches_scikit_learn(shape, settings, solver):
    X = table(*shape)
    ours, theirs = PCA(**settings, svd_solver=solver).fit(X), exact(X, **settings)
    assert_same_fit(ours, theirs)
    scores = theirs.transform(X)
    np.testing.assert_allclose(ours.transform(X), scores, atol=1e-6)
    np.testing.assert_allclose(
        ours.inverse_transform(scores), theirs.inverse_transform(scores), atol=1e-6
    )


@pytest.mark.parametrize("count", ["mle", 0, 5])
def test_probabilistic_model(count):
    X = table() * np.where(np.arange(12) < 3, 1, 1 / table().std(0))
    ours, theirs = PCA(count).fit(X), exact(X, n_components=count)
    assert_same_fit(ours, theirs)
    np.testing.assert_allclose(ours.get_precision(), theirs.get_precision(), atol=1e-9)
    np.testing.assert_allclose(ours.score_samples(X), theirs.score_samples(X))


@pytest.mark.parametrize(
    ("shape", "solver"),
    [(TALL, "auto"), (WIDE, "auto"), (LARGE_WIDE, "auto"), (LARGE_WIDE, "arpack")],
    ids=str,
)
def test_standardizing_with_a_constant_column(shape, solver):
    X = table(*shape).cumsum(1)
    padded = np.column_stack((X, np.full(len(X), 14.62)))
    ours = PCA(3, standardize=True, svd_solver=solver).fit(padded)
    expected = make_pipeline(
        StandardScaler(), decomposition.PCA(3, svd_solver="full")
    ).fit_transform(X)
    np.testing.assert_allclose(ours.transform(padded), expected, atol=1e-6)
    np.testing.assert_allclose(ours.components_[:, -1], 0, atol=1e-9)


def test_float32_far_from_the_origin():
    X = (np.random.default_rng(0).normal(size=(100_000, 8)) * np.arange(1, 9) + 10_000).astype("f4")
    pca = PCA().fit(X)
    assert pca.components_.dtype == pca.transform(X).dtype == np.float32
    assert_same_fit(pca, exact(X.astype(float)), 1e-5)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "solver"),
    [((300, 10), "auto"), ((300, 10), "full"), (LARGE_WIDE, "auto"), (LARGE_WIDE, "arpack")],
    ids=str,
)
def test_whitening_beyond_the_rank_gives_zeros(kind, shape, solver):
    X = (table(shape[0], 2) @ table(2, shape[1])).astype(kind)
    variances = PCA(10, whiten=True, svd_solver=solver).fit_transform(X).var(0, ddof=1)
    np.testing.assert_allclose(variances, [1, 1] + [0] * 8, rtol=1e-3)


def test_whitening_keeps_columns_of_very_different_scales():
    X = (table(500, 4) * [1e4, 1, 1e-1, 1e-2]).astype(np.float32)
    np.testing.assert_allclose(PCA(whiten=True).fit_transform(X).var(0, ddof=1), 1, rtol=1e-2)


FORMS = {
    "uint8": lambda X: X.astype(np.uint8),
    "int64, column-major": lambda X: np.asfortranarray(X.astype(np.int64)),
    "big-endian, reversed": lambda X: X.astype(">f8")[::-1],
    "float16": lambda X: X.astype(np.float16),
    "lists": np.ndarray.tolist,
    "DataFrame": lambda X: pd.DataFrame(X).astype({0: "Int64", 1: "float32"}),
    "CSR": scipy.sparse.csr_array,
    "COO matrix": scipy.sparse.coo_matrix,
    "tensor": torch.from_numpy,
    "DataLoader": lambda X: DataLoader(
        TensorDataset(torch.from_numpy(X).view(-1, 10, 15), torch.zeros(len(X))), 70
    ),
}


def counts(rows=900, columns=150):
    return (
        np.random.default_rng(0)
        .poisson(9 / np.arange(1, columns + 1), (rows, columns))
        .astype(float)
    )


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_the_same_counts(form):
    X = counts()
    assert_same_fit(PCA(4).fit(FORMS[form](X)), exact(X, n_components=4))


def test_large_sparse_matrix_is_never_densified():
    X = scipy.sparse.hstack(
        (scipy.sparse.csr_array(counts(50_000, 5)), scipy.sparse.eye_array(50_000))
    ).tocsr()
    pca = PCA(3).fit(X)  # dense, it would take 20 GB
    assert pca.transform(X).var(0, ddof=1) == pytest.approx(pca.explained_variance_)
    assert pca.explained_variance_ == pytest.approx(
        exact(counts(50_000, 5)).explained_variance_[:3], rel=1e-3
    )


def test_wide_data_goes_through_the_gram_matrix():
    X = torch.randn(100, 200_000)
    with launches() as names:
        pca = PCA(2).fit(X)
    assert "_gram_part" in names
    torch.testing.assert_close(pca.transform(X).var(0), pca.explained_variance_, rtol=1e-4, atol=0)


def test_read_only_memmap_is_not_copied(tmp_path):
    np.save(tmp_path / "rows.npy", table(400_000, 16).astype(np.float32))
    X, pca = np.load(tmp_path / "rows.npy", mmap_mode="r"), PCA(2)
    pca.fit(X)
    tracemalloc.start()
    pca.fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 10


@pytest.mark.parametrize("chunk", [1000, 1])
def test_streaming_equals_one_fit(chunk):
    X, pca = table(1041, 110) + 1e4, PCA(100)
    for start in range(0, len(X), chunk):
        pca.partial_fit(X[start : start + chunk])
    assert_same_fit(pickle.loads(pickle.dumps(pca)), exact(X, n_components=100))


def test_streaming_needs_enough_rows_only_when_read():
    X, pca = table(), PCA(5).partial_fit(table()[:3])
    with pytest.raises(NotFittedError, match="too few rows"):
        pca.transform(X)
    assert_same_fit(pca.partial_fit(X[3:]), exact(X, n_components=5))


def test_merging_partial_fits():
    X = table()
    parts = [PCA(3).fit(X[:50]), PCA(3).partial_fit(X[50:51]), PCA(3).partial_fit(X[51:])]
    assert_same_fit(PCA(3).merge(*parts), exact(X, n_components=3))
    assert parts[0].n_samples_ == 50


def test_fit_across_two_ranks(tmp_path):
    np.save(tmp_path / "rows.npy", table())
    (tmp_path / "rank.py").write_text("""
import pickle, numpy as np, torch.distributed as dist, mlfast
dist.init_process_group("gloo")
rows = np.split(np.load("rows.npy"), [70])[dist.get_rank()]
with open(f"{dist.get_rank()}.pickle", "wb") as file:
    pickle.dump(mlfast.PCA(3).partial_fit(rows).merge_ranks(), file)
dist.destroy_process_group()
""")
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    launcher += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    run_python(*launcher.split(), "rank.py", cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
    for rank in range(2):
        assert_same_fit(
            pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()), exact(table(), n_components=3)
        )


@pytest.mark.parametrize("solver", ["auto", "randomized"])
def test_fits_repeat_exactly(solver):
    X = table(400, 150)
    np.testing.assert_array_equal(
        PCA(3, svd_solver=solver).fit_transform(X), PCA(3, svd_solver=solver).fit(X).transform(X)
    )


@pytest.mark.parametrize("form", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("count", [2, 20])
def test_transforming_several_blocks(count, form):
    X = table(150_001, 30)
    pca = PCA(count).fit(X[:500])
    scores = np.asarray(pca.transform(form(X)))
    assert scores.flags.c_contiguous
    np.testing.assert_allclose(scores, (X - pca.mean_) @ pca.components_.T, atol=1e-11)


def test_sign_alignment():
    X = table()
    reference = PCA(3).fit(X).components_ * [[1], [-1], [-1]]
    np.testing.assert_array_equal(PCA(3).fit(X).align_signs(reference).components_, reference)


def test_data_frames_keep_their_names():
    frame = pd.DataFrame(table(), columns=list("abcdefghijkl"), index=range(5, 205))
    pca = PCA(2).set_output(transform="pandas").fit(frame)
    scores = pca.transform(frame)
    assert (list(scores.columns), scores.index[0]) == (["pca0", "pca1"], 5)
    pd.testing.assert_frame_equal(pca.fit_transform(frame), scores)
    for method in (pca.transform, pca.partial_fit):
        with pytest.raises(ValueError, match="same order"):
            method(frame[frame.columns[::-1]])


def test_tensors_stay_tensors_and_the_layer_agrees():
    X = torch.from_numpy(table()).float().requires_grad_()
    pca = PCA(3, whiten=True, standardize=True).fit(X)
    scores, layer = pca.transform(X), PCAProjection(12, 3)
    layer.load_state_dict(pca.to_module().state_dict())
    assert scores.requires_grad
    torch.testing.assert_close(layer(X), scores)


def spoiled(value):
    X = table()
    X[17, 2] = value
    return X


@pytest.mark.parametrize(
    ("method", "X", "message"),
    [
        ("fit", DataLoader([]), "empty DataLoader"),
        ("fit", table(5, 2), "n_components=3 must be between"),
        ("fit", spoiled(np.nan), "NaN or inf in row 17"),
        ("fit", spoiled(np.inf)[15:20], "NaN or inf in row 2"),
        ("fit", spoiled(1e30).astype("f4"), "too large"),
        ("partial_fit", spoiled(np.nan), "NaN or inf in row 17"),
        ("partial_fit", table(9, 11), "11 features"),
        ("partial_fit", DataLoader(torch.from_numpy(spoiled(np.nan)), 10), "NaN"),
    ],
)
def test_error_changes_nothing(method, X, message):
    pca = PCA(3).fit(table())
    with pytest.raises(ValueError, match=message):
        getattr(pca, method)(X)
    assert_same_fit(pca, exact(table(), n_components=3))


@pytest.mark.parametrize(
    ("shape", "solver"), [((300, 1000), "auto"), ((1000, 300), "arpack")], ids=str
)
def test_one_huge_column_does_not_drown_the_rest(shape, solver):
    X = table(*shape).astype(np.float32)
    X[:, 0] *= 1e4
    ours, theirs = (
        PCA(4, svd_solver=solver, whiten=True).fit(X),
        exact(X.astype(float), n_components=4),
    )
    np.testing.assert_allclose(ours.explained_variance_, theirs.explained_variance_, rtol=1e-4)
    np.testing.assert_allclose(ours.transform(X).var(0, ddof=1), 1, rtol=1e-3)


@pytest.mark.parametrize("classes", [128, 200, 256])
def test_balanced_one_hot_columns(classes):
    X = np.tile(np.eye(classes), (2, 1))
    np.testing.assert_allclose(PCA(1).fit_transform(X).var(0, ddof=1), 2 / (len(X) - 1))


@pytest.mark.parametrize("solver", ["auto", "arpack"])
def test_sparse_with_duplicate_entries_and_a_timestamp(solver):
    X = counts()
    X[:, 9] += 1.7e9
    half = scipy.sparse.csr_array(X / 2)
    doubled = scipy.sparse.csr_array((half.data.repeat(2), half.indices.repeat(2), 2 * half.indptr))
    assert_same_fit(PCA(3, svd_solver=solver).fit(doubled), exact(X, n_components=3))


def test_save_and_load_in_the_middle_of_a_stream(tmp_path):
    x = torch.randn(60, 4).numpy()
    save([PCA(2).partial_fit(x[:25]), PCA(2, svd_solver="full").fit(x)], tmp_path / "both")
    streamed, whole = load(tmp_path / "both")
    np.testing.assert_allclose(
        streamed.partial_fit(x[25:]).transform(x), whole.transform(x), atol=1e-4
    )


@pytest.mark.parametrize("noise", [1, 1e-3, 1e-8])
def test_noise_variance_of_a_small_wide_table(noise):
    random = np.random.default_rng(0)
    x = random.normal(size=(40, 3)) @ random.normal(size=(3, 300))
    x += noise * random.normal(size=x.shape)
    expected = PCA(3, svd_solver="full").fit(x).noise_variance_
    assert PCA(3).fit(x).noise_variance_ == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(900, 600), (600, 900)], ids=str)
def test_iterates_where_that_is_cheaper(shape, precision):
    X = table(*shape).astype(precision)
    with launches() as names:
        pca = PCA(3).fit(X)
    assert "_extend" in names
    assert_same_fit(pca, exact(X.astype(float), n_components=3), 1e-4 if X.itemsize == 4 else 1e-8)


def test_a_fit_that_iterated_can_be_continued():
    X = table(1400, 600).astype(np.float32)
    expected, (first, second) = exact(X.astype(float), n_components=3), np.split(X, 2)
    assert_same_fit(PCA(3).fit(first).partial_fit(second), expected, 1e-4)
    assert_same_fit(PCA(3).fit(first).merge(PCA(3).fit(second)), expected, 1e-4)
