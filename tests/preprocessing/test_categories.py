"""What makes two values one category."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from mlfast.preprocessing import CategoricalEncoder, TablePreprocessor

IDS = [2**60 + 1, 2**60 + 2, 2**60 + 3]
LEVELS = ["low", "medium", "high"]


def column(values, dtype=None):
    return pd.DataFrame({"code": pd.Series(values, dtype=dtype)})


def codes(train, test=None, **options):
    encoder = CategoricalEncoder("ordinal", **options).fit(train)
    return encoder.transform(train if test is None else test)[:, 0].tolist()


def test_unseen_missing_and_rare_categories():
    train, test = [["b"], ["a"], ["b"], ["c"], ["c"]], [["c"], ["new"], [None], ["a"]]
    assert CategoricalEncoder("ordinal").fit(train).transform(test).ravel().tolist() == [2, 3, 3, 0]
    encoder = CategoricalEncoder(max_categories=2).fit(train)
    assert encoder.transform(test).tolist() == [[0, 1], [0, 0], [0, 0], [0, 0]]
    assert encoder.get_feature_names_out().tolist() == ["x0_b", "x0_c"]


def test_a_category_is_the_same_in_any_dtype():
    encoder = CategoricalEncoder("ordinal").fit(np.array([[0.1], [2], [10]], np.float32))
    for same in ([[10], [2], [0.1]], [["10"], ["2.0"], ["0.1"]]):
        assert encoder.transform(same).ravel().tolist() == [2, 1, 0]


def test_case_can_count():
    values = [["a"], ["A"], ["A"], ["e\u0301"], ["é"]]
    assert len(CategoricalEncoder().fit(values).categories_[0]) == 2
    assert len(CategoricalEncoder(ignore_case=False).fit(values).categories_[0]) == 3


def test_an_identifier_is_not_one_hot_encoded_unasked():
    frame = pd.DataFrame({"id": [f"user{index}" for index in range(1001)]})
    with pytest.raises(ValueError, match="'id' has 1001 different values"):
        TablePreprocessor().fit(frame)
    assert TablePreprocessor(max_categories=10).fit_transform(frame).shape == (1001, 10)


@pytest.mark.parametrize(
    "table",
    [
        torch.tensor(IDS)[:, None],
        torch.tensor([[2**30 + 1], [2**30 + 2], [2**30 + 3]], dtype=torch.int32),
        np.array(IDS, np.uint64)[:, None],
        np.ma.masked_equal([*IDS, 0], 0)[:, None],
        [[code, 0.5] for code in IDS],
        column([*IDS, None], "Int64"),
        pl.DataFrame({"code": [*IDS, None]}),
        pl.DataFrame({"code": IDS}, {"code": pl.Int128}),
        pa.table({"code": [*IDS, None]}),
    ],
    ids=lambda table: type(table).__name__,
)
def test_large_integers_stay_apart(table):
    assert codes(table)[:3] == [0, 1, 2]
    steps = TablePreprocessor(categorical=[0], encoding="ordinal")
    assert steps.fit_transform(table)[:3, -1].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "texts", [["250", "250.0", "250.00"], ["007", "07", "7"], ["1.1", "1.10", "x"], ["1", "true"]]
)
def test_text_is_a_code_as_it_is_spelt(texts):
    assert codes(column(texts)) == list(range(len(texts)))
    assert codes(column(texts[:1]), column(texts[:2])) == [0, 1]


DAYS = pd.to_datetime(["2024-01-02", "2024-03-04"])
SAME_CODES = {
    "padded": [[1, 20], [1.0, 20.0], ["01", "020"]],
    "decimal": [[1.5, 2], ["1.50", "2.00"], [Decimal("1.50"), Decimal("2.00")]],
    "exponent": [[1e-5, 1e3], ["0.00001", "1E3"]],
    "single": [np.float32([0.123456789, 2]), [0.123456789, 2], ["0.123456789", "2"]],
    "widened": [np.float32([0.1, 0.7]), np.float32([0.1, 0.7]).astype(float)],
    "truth": [[False, True], [0, 1], ["FALSE", "true"]],
    "dates": [
        DAYS,
        DAYS.date,
        DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo"),
        ["2024-01-02T00:00:00", "4 March 2024"],
    ],
    "durations": [
        np.array([1, 2], "m8[s]"),
        np.array([1000, 2000], "m8[ms]"),
        pd.Series([datetime.timedelta(seconds=1), datetime.timedelta(seconds=2)], dtype=object),
    ],
}


@pytest.mark.parametrize("kind", SAME_CODES)
def test_a_code_is_found_in_another_dtype(kind):
    first, *others = map(column, SAME_CODES[kind])
    for other in others:
        assert codes(first, other) == [0, 1]
        assert codes(other, first) == codes(other)


@pytest.mark.parametrize(
    ("train", "test"),
    [(["250", "250.0"], [250]), (IDS, [float(IDS[0])]), ([2**24, 2**24 + 1], np.float32([2**24]))],
)
def test_a_number_that_may_be_several_codes_is_refused(train, test):
    with pytest.raises(ValueError, match=r"'code' holds \d+, which may be any of the categories"):
        codes(column(train), column(test))


@pytest.mark.parametrize(
    "form",
    [
        lambda values: column(pd.Categorical(values, LEVELS)),
        lambda values: column(pd.Categorical(values, LEVELS, ordered=True)),
        lambda values: pl.DataFrame({"code": values}, {"code": pl.Enum(LEVELS)}),
        lambda values: pa.table(column(pd.Categorical(values, LEVELS, ordered=True))),
    ],
)
def test_declared_categories_keep_their_order_even_if_unused(form):
    train = form(["high", None, "low", "high"])
    assert codes(train) == [2, 3, 0, 2]
    assert codes(train, column(LEVELS)) == [0, 1, 2]
    assert codes(train, column(LEVELS), max_categories=2) == [0, 2, 1]


def test_ranked_levels_may_differ_in_case_alone():
    genotypes = pd.Categorical(["AA", "aa", "Aa"], ["aa", "Aa", "AA"], ordered=True)
    assert codes(column(genotypes)) == [2, 0, 1]


def test_output_names_are_unique():
    table = pd.DataFrame({"a": ["b_c", "d"], "a_b": ["c", "c_2"], "a_d": [1.0, 2.0]})
    out = TablePreprocessor().set_output(transform="pandas").fit_transform(table)
    assert list(out) == ["a_d", "a_b_c", "a_d_2", "a_b_c_3", "a_b_c_2"]
    assert out["a_d"].tolist() == [-1, 1]
    assert len(set(CategoricalEncoder().fit(table).get_feature_names_out())) == 6


def test_an_encoder_of_format_1_matches_what_it_did():
    encoder = CategoricalEncoder.__new__(CategoricalEncoder)
    settings = CategoricalEncoder("ordinal").get_params()
    encoder.__setstate__(settings | {"n_features_in_": 1, "categories_": [["True", "007", "7"]]})
    values = column([True, "1", "007", 7, "7.00", "8"], object)
    assert encoder.transform(values)[:, 0].tolist() == [0, 0, 1, 2, 2, 3]
