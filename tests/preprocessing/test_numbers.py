"""The transformers of numbers."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import impute, preprocessing

from mlfast.preprocessing import (
    ConstantFilter,
    Imputer,
    IQRFilter,
    MinMaxScaler,
    StandardScaler,
    TablePreprocessor,
    drop_missing,
    missing_report,
)
from tests.backends import launches

SCALERS = pytest.mark.parametrize("kind", [StandardScaler, MinMaxScaler])
ALL = pytest.mark.parametrize("kind", [StandardScaler, MinMaxScaler, Imputer, IQRFilter])


def table(rows=300, columns=5, seed=0):
    random = np.random.default_rng(seed)
    x = (random.standard_t(3, (rows, columns)) * np.arange(1, columns + 1) + 7).round(1)
    return np.where(random.random(x.shape) < 0.1, np.nan, x)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (StandardScaler(), preprocessing.StandardScaler()),
        (StandardScaler(with_mean=False), preprocessing.StandardScaler(with_mean=False)),
        (StandardScaler(with_std=False), preprocessing.StandardScaler(with_std=False)),
        (MinMaxScaler(), preprocessing.MinMaxScaler()),
        (MinMaxScaler((-2, 3), clip=True), preprocessing.MinMaxScaler((-2, 3), clip=True)),
        (Imputer(), impute.SimpleImputer()),
        (Imputer("median"), impute.SimpleImputer(strategy="median")),
        (Imputer("most_frequent"), impute.SimpleImputer(strategy="most_frequent")),
        (
            Imputer("constant", fill_value=4),
            impute.SimpleImputer(strategy="constant", fill_value=4),
        ),
    ],
    ids=repr,
)
def test_equals_scikit_learn(backend, ours, theirs):
    train, test = table(), 3 * table(seed=1)
    kept = train.copy()
    np.testing.assert_allclose(ours.fit_transform(train), theirs.fit_transform(train), atol=1e-12)
    np.testing.assert_allclose(ours.transform(test), theirs.transform(test), atol=1e-12)
    np.testing.assert_array_equal(train, kept)
    for name in ("mean_", "var_", "scale_", "min_", "data_range_", "statistics_"):
        if getattr(theirs, name, None) is not None:
            np.testing.assert_allclose(getattr(ours, name), np.array(getattr(theirs, name), float))


def test_large_tables_run_the_kernels():
    with launches() as names:
        IQRFilter().fit_transform(table(20_000))
    assert names == ["_summarise_segment", "_pool_segments", "_sift_stream", "_map_piece"]


@SCALERS
def test_inverse_transform(kind):
    x = table()
    scaler = kind().fit(x)
    np.testing.assert_allclose(scaler.inverse_transform(scaler.transform(x)), x, atol=1e-12)


@SCALERS
@given(cuts=st.lists(st.integers(1, 60), max_size=5))
def test_partial_fit_equals_one_fit(kind, cuts):
    x, scaler = table(60), kind()
    x[:30, 0] = np.nan
    for chunk in np.split(x, sorted(cuts)):
        scaler.partial_fit(chunk)
    np.testing.assert_allclose(scaler.transform(x), kind().fit_transform(x), atol=1e-12)
    theirs = getattr(preprocessing, kind.__name__)().fit(x)
    np.testing.assert_array_equal(scaler.n_samples_seen_, theirs.n_samples_seen_)


@SCALERS
def test_a_constant_column_becomes_zeros(backend, dtype, kind):
    assert not kind().fit_transform(torch.full((1000, 1), 14.62, dtype=dtype)).any()
    assert abs(kind().fit_transform([[0.1 + 0.2], [0.3]])).max() < 1e-15


@pytest.mark.parametrize("centre", [0, 1, 14.62])
def test_a_column_that_varies_at_1e_minus_12_gets_unit_variance(backend, centre):
    x = centre + 1e-12 * np.random.default_rng(0).normal(size=(1000, 1))
    assert StandardScaler().fit_transform(x).std() == pytest.approx(1, abs=1e-4)


def test_float32_far_from_zero_or_near_its_limits(backend):
    x = (torch.randn(5000, 3) * torch.tensor([1, 5e37, 1e-40]) + torch.tensor([1e6, 0, 0])).numpy()
    scaled = StandardScaler().fit_transform(x).astype(float)
    np.testing.assert_allclose([scaled.mean(0), scaled.std(0) - 1], 0, atol=1e-6)
    scaled = MinMaxScaler().fit_transform(x)
    assert (scaled.min(0).tolist(), scaled.max(0).tolist()) == ([0] * 3, [1] * 3)


@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_a_variance_beyond_float64_is_an_error(backend, size):
    with pytest.raises(ValueError, match=r"'x0' runs from .* change its unit"):
        StandardScaler().fit([[size], [2 * size]])


@ALL
def test_an_empty_column_is_kept(backend, kind):
    x = table(columns=3)
    x[:, 1] = np.nan
    fitted = kind().fit(x)
    assert fitted.transform(x).shape == (300, 3)
    assert fitted.transform([[1, 5, 1]])[0, 1] == 5


@ALL
def test_validation_rows_change_no_statistic(kind):
    x = table()
    fitted = kind().fit(x)
    before = fitted.transform(x)
    together = fitted.transform(np.vstack([x, np.full(5, 1e9)]))
    np.testing.assert_array_equal(together[:-1], before)
    np.testing.assert_array_equal(fitted.transform(x), before)


@ALL
def test_inf_is_named_and_leaves_the_fit_as_it_was(backend, kind):
    good = pd.DataFrame(table(), columns=list("abcde"))
    fitted, bad = kind().fit(good), good.copy()
    bad.loc[17, "c"] = -np.inf
    before = fitted.transform(good)
    for method in ("fit", "transform", "partial_fit", "inverse_transform", "flag"):
        if hasattr(fitted, method):
            with pytest.raises(ValueError, match="column 'c' holds -inf in row 17"):
                getattr(fitted, method)(bad)
    np.testing.assert_array_equal(fitted.transform(good), before)


@ALL
def test_tensors_stay_tensors(kind):
    x = torch.from_numpy(table()).bfloat16()
    out = kind().fit_transform(x)
    assert out.dtype == torch.float32
    np.testing.assert_allclose(out, kind().fit_transform(x.float().numpy()), atol=1e-6)


@SCALERS
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint32, torch.int64, torch.uint64], ids=str)
def test_integers_are_scaled_before_they_are_rounded(kind, dtype):
    steps = torch.arange(60)[:, None]
    seconds, expected = (steps + 1_700_000_000).to(dtype), kind().fit_transform(steps.float())
    torch.testing.assert_close(kind().fit_transform(seconds), expected)
    scale = "standard" if kind is StandardScaler else "minmax"
    torch.testing.assert_close(TablePreprocessor(scale=scale).fit_transform(seconds), expected)


@pytest.mark.parametrize("kind", [Imputer, IQRFilter, ConstantFilter])
def test_integers_that_are_passed_on_keep_their_values(kind):
    small = torch.arange(5)[:, None]
    assert kind().fit_transform(small).dtype == torch.float32
    assert kind().fit_transform(small + 2**30).tolist() == (small + 2**30).tolist()


@ALL
@pytest.mark.parametrize("form", [np.array, torch.tensor, pd.DataFrame])
def test_integers_that_float64_would_merge_are_refused(kind, form):
    with pytest.raises(ValueError, match="subtract an offset"):
        kind().fit(form([[2**60 + step] for step in range(9)]))
    nanoseconds = form([[2**60 + 1 + step * 10**9, 2**60 + 1] for step in range(9)])
    assert len(np.unique(kind().fit_transform(nanoseconds)[:, 0])) == 9


def test_gradients_pass_through():
    x = torch.randn(20_000, 2, requires_grad=True)
    scaler = StandardScaler().fit(x)
    scaler.transform(x).sum().backward()
    np.testing.assert_allclose(x.grad[7], 1 / scaler.scale_, rtol=1e-6)


def test_outliers_are_flagged_clipped_or_dropped_with_their_labels(backend):
    x, y = table(), torch.arange(300)
    outliers = IQRFilter().fit(x)
    first, third = np.nanquantile(x, [0.25, 0.75], axis=0)
    low, high = first - 1.5 * (third - first), third + 1.5 * (third - first)
    flags = (x < low) | (x > high)
    assert flags.any()
    np.testing.assert_array_equal(outliers.flag(x), flags)
    np.testing.assert_allclose(outliers.transform(x), x.clip(low, high))
    kept, labels = outliers.drop(pd.DataFrame(x), y)
    assert kept.index.tolist() == labels.tolist() == np.flatnonzero(~flags.any(1)).tolist()


def test_equal_quartiles_flag_nothing_by_default():
    x = np.r_[np.zeros(90), 1:11][:, None]
    assert not IQRFilter().fit(x).flag(x).any()
    assert IQRFilter(zero_iqr="flag").fit(x).flag(x).sum() == 10


def test_quartiles_of_20_million_values():
    x = np.random.default_rng(0).random((20_000_000, 1), np.float32)
    expected = np.quantile(x.astype(float), [0.25, 0.75], axis=0)
    np.testing.assert_allclose(IQRFilter().fit(x).quartiles_, expected, rtol=1e-15)


def test_constant_columns_are_dropped_by_name():
    frame = pd.DataFrame({"same": 14.62, "varies": [1, 2], "empty": np.nan, "gap": [1, None]})
    out = ConstantFilter().set_output(transform="pandas").fit_transform(frame)
    pd.testing.assert_frame_equal(out, frame[["varies", "gap"]].astype(float))


GAPS = pd.DataFrame(
    {
        "count": pd.array([1, None, 3, None], "Int64"),
        "name": ["a", " ", None, None],
        "day": pd.to_datetime(["2024-01-01", "2024-01-02", "2024-01-03", None]),
    }
)


def test_missing_report():
    report = missing_report(GAPS)
    assert report["missing"].to_dict() == {"count": 2, "name": 3, "day": 1}
    assert report["share"].tolist() == [0.5, 0.75, 0.25]
    assert missing_report(torch.tensor([[1, torch.nan]]))["missing"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("options", "rows"), [({}, [0]), ({"how": "all"}, [0, 1, 2]), ({"columns": "count"}, [0, 2])]
)
def test_drop_missing_keeps_rows_aligned(options, rows):
    labels = pd.Series(range(4), index=[9, 8, 7, 6])
    for frame in (GAPS, pl.from_pandas(GAPS)):
        kept, *aligned = drop_missing(frame, labels, np.arange(4), [0, 1, 2, 3], **options)
        assert (type(kept), len(kept)) == (type(frame), len(rows))
        assert [list(part) for part in aligned] == [rows] * 3


def test_labels_of_another_length_are_refused():
    with pytest.raises(ValueError, match="X has 4 rows, but what goes with it has 5"):
        drop_missing(GAPS, range(5))
