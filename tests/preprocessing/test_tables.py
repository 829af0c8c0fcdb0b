"""Tables as users have them, categories, and the protocol that all transformers follow."""

import datetime
import decimal
import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import compose, impute, pipeline, preprocessing
from sklearn.utils.estimator_checks import parametrize_with_checks

import mlfast
from mlfast.preprocessing import (
    CategoricalEncoder,
    ConstantFilter,
    Imputer,
    IQRFilter,
    MinMaxScaler,
    StandardScaler,
    TablePreprocessor,
)
from tests.backends import run_python

KINDS = [
    StandardScaler,
    MinMaxScaler,
    Imputer,
    IQRFilter,
    ConstantFilter,
    CategoricalEncoder,
    TablePreprocessor,
]
CLEAN = pd.DataFrame(
    {
        "mass": [1.5, np.nan, 4.25, 8.0, 2.0],
        "eggs": [1, 2, 2, 0, 7],
        "ringed": [True, False, True, True, False],
        "laid": pd.to_datetime(["2007-11-11", "2008-01-02", None, "2009-05-06", "1960-02-29"]),
        "island": ["Dream", "Biscoe", None, "Dream", "Torgersen"],
    }
)


def with_empty_rows(frame):
    return frame.reindex([0, -1, 1, 2, 3, 4, -2])


FORMS = {
    "nullable": lambda f: f.convert_dtypes(),
    "arrow": lambda f: f.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda f: f.astype(object),
    "narrow": lambda f: f.astype({"mass": "float32", "eggs": "uint8", "laid": "datetime64[s]"}),
    "decimals": lambda f: f.assign(mass=[decimal.Decimal(value) for value in f.mass]),
    "sparse": lambda f: f.astype({"mass": "Sparse[float]"}),
    "categorical": lambda f: f.astype({"island": "category"}),
    "dictionary": lambda f: f.astype(
        {"island": pd.ArrowDtype(pa.dictionary(pa.int32(), pa.string()))}
    ),
    "date objects": lambda f: f.assign(laid=f.laid.dt.date),
    "arrow dates": lambda f: f.assign(laid=f.laid.dt.date.astype("date32[pyarrow]")),
    "periods": lambda f: f.assign(laid=f.laid.dt.to_period("D")),
    "iso text": lambda f: f.assign(laid=f.laid.dt.strftime("%Y-%m-%d")),
    "written dates": lambda f: f.assign(laid=f.laid.dt.strftime("%d %b %Y")),
    "time zone": lambda f: f.assign(laid=f.laid.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
    "blanks": lambda f: f.astype(object).fillna(" "),
    "spelling": lambda f: f.assign(island=[" DREAM", "biscoe ", "", "Dream", "ＴＯＲＧＥＲＳＥＮ"]),
    "header case": lambda f: f.rename(columns=lambda name: f" {name.upper()}"),
    "index": lambda f: f.set_axis([4, 4, 2, 1, 0]),
    "polars": pl.from_pandas,
    "arrow table": pa.Table.from_pandas,
    "object array": lambda f: f.to_numpy(),
    "lists": lambda f: f.to_numpy().tolist(),
}


@parametrize_with_checks([kind() for kind in KINDS])
def test_scikit_learn_protocol(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", KINDS)
def test_save_and_load(kind, tmp_path):
    frame = CLEAN if kind in (CategoricalEncoder, TablePreprocessor) else CLEAN.iloc[:, :4]
    options = {"outlier_factor": 1, "drop_constant": True} if kind is TablePreprocessor else {}
    fitted = kind(**options).set_output(transform="pandas").fit(frame)
    mlfast.save(fitted, tmp_path / "fitted")
    loaded = mlfast.load(tmp_path / "fitted")
    pd.testing.assert_frame_equal(loaded.transform(frame.iloc[:, ::-1]), fitted.transform(frame))


def test_equals_a_scikit_learn_pipeline():
    frame = CLEAN.drop(columns="laid").fillna({"island": "Dream"})
    numbers = pipeline.make_pipeline(
        impute.SimpleImputer(strategy="median"), preprocessing.StandardScaler()
    )
    theirs = compose.make_column_transformer(
        (numbers, ["mass", "eggs", "ringed"]),
        (preprocessing.OneHotEncoder(), ["island"]),
        verbose_feature_names_out=False,
    )
    ours = TablePreprocessor(dtype="float64")
    np.testing.assert_allclose(ours.fit_transform(frame), theirs.fit_transform(frame), atol=1e-12)
    assert ours.get_feature_names_out().tolist() == theirs.get_feature_names_out().tolist()


@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_what_clean_data_gives(form):
    fitted, other = TablePreprocessor().fit(CLEAN), FORMS[form](CLEAN)
    expected = fitted.transform(CLEAN)
    assert expected.shape == (5, 7)
    np.testing.assert_array_equal(fitted.transform(other), expected)
    np.testing.assert_array_equal(TablePreprocessor().fit_transform(other), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_empty_rows_change_no_other_row(kind):
    frame = CLEAN if kind in (CategoricalEncoder, TablePreprocessor) else CLEAN.iloc[:, :4]
    out = kind().fit_transform(with_empty_rows(frame))
    np.testing.assert_allclose(out[[0, 2, 3, 4, 5]], kind().fit_transform(frame), atol=1e-12)


@given(st.permutations([*CLEAN, "label"]))
def test_columns_are_matched_by_name(names):
    fitted = TablePreprocessor().fit(CLEAN)
    shuffled = CLEAN.assign(label="x")[list(names)]
    np.testing.assert_array_equal(fitted.transform(shuffled), fitted.transform(CLEAN))


def test_integer_labels_are_names_too():
    frame = pd.DataFrame([[1, 10], [2, 30], [4, 20]])
    fitted = MinMaxScaler().fit(frame)
    np.testing.assert_array_equal(fitted.transform(frame[[1, 0]]), fitted.transform(frame))


def test_arrays_in_any_form():
    x = np.array([[1, 5], [2, -9], [4, 6]])
    expected = StandardScaler().fit_transform(np.where(x < 0, np.nan, x))
    masked = np.ma.masked_less(x, 0)
    records = np.rec.fromarrays(masked.astype(float).filled(np.nan).T)
    swapped = masked.astype(">f8").filled(np.nan)[::-1].copy()[::-1]
    for form in (masked, records, swapped):
        np.testing.assert_array_equal(StandardScaler().fit_transform(form), expected)
    with pytest.raises(ValueError, match="X has masked values"):
        StandardScaler().fit(list(masked))


def test_dates_and_durations_are_seconds():
    frame = pd.DataFrame(
        {
            "when": ["1970-01-02T00:00:00.5", "1970-01-01 02:00+01:00"],
            "took": pd.to_timedelta([90, -1.5], "s"),
            "at": [datetime.time(0, 1), datetime.time(1)],
        }
    )
    assert Imputer().fit_transform(frame).tolist() == [[86400.5, 90, 60], [3600, -1.5, 3600]]


def test_one_row_of_nothing_and_no_rows():
    fitted = TablePreprocessor().fit(CLEAN)
    out = fitted.transform(pd.DataFrame([dict.fromkeys(CLEAN)]))
    assert np.isfinite(out).all()
    assert fitted.transform(CLEAN[:0]).shape == (0, 7)


@pytest.mark.parametrize(
    ("values", "culprit"),
    [
        (["1,5", "2,5", "3", "4", "5"], "1,5"),
        (["1.5", "2", " n/a", "4", "5"], " n/a"),
        ([1.5, 2, 3, "?", 5], r"\?"),
        (["1", "2", "3", "4", "5"], "1"),
        (["-", "-", "-", "-", "7"], "-"),
        (["$1,200.50", "$3", "$4", "$5", "$6"], r"\$1,200.50"),
        (["5 %", "6%", "7%", "8%", "9%"], "5 %"),
        (["3 kg", "4 kg", "5 kg", "6 kg", "7 kg"], "3 kg"),
        (["1 200", "1 300", "900", "800", "700"], "1 200"),
        (["N/A", "null", "?", "#DIV/0!", "7"], "N/A"),
        (["12.5 knots"] * 5, "12.5 knots"),
        (["12ms"] * 5, "12ms"),
        ([b"1.5"] * 5, "1.5"),
        (["01/02/2024"] * 5, "01/02/2024"),
    ],
)
def test_numbers_as_text_are_categories_only_if_declared(values, culprit):
    bad = CLEAN.assign(mass=pd.Series(values, dtype=object))
    fitted = TablePreprocessor().fit(CLEAN)
    for call in (TablePreprocessor().fit, fitted.transform, StandardScaler().fit):
        with pytest.raises(ValueError, match=f"column 'mass' .* '{culprit}' in row"):
            call(bad)
    assert TablePreprocessor(categorical=["mass"]).fit(bad).category_columns_ == [0, 4]
    assert TablePreprocessor().fit(bad.astype({"mass": "category"})).category_columns_ == [0, 4]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (CLEAN.drop(columns="eggs"), "no column 'eggs'"),
        (CLEAN.assign(eggs=[0, 0, np.inf, 0, 0]), "column 'eggs' holds inf in row 2"),
        (CLEAN.assign(eggs=1j), "column 'eggs' must be real"),
        (CLEAN.assign(laid=1.7e18), "'laid' held dates when fitted, but now holds numbers"),
        (CLEAN.assign(laid="2024-02-31"), "'laid' holds an impossible date"),
        (pd.concat([CLEAN, CLEAN.eggs], axis=1), "2 columns named 'eggs'"),
        (CLEAN.to_numpy()[:, :3], "X has 3 features, but TablePreprocessor is expecting 5"),
    ],
)
def test_bad_tables(bad, message):
    with pytest.raises(ValueError, match=message):
        TablePreprocessor().fit(CLEAN).transform(bad)


def test_a_column_that_was_empty_in_training_gives_a_constant():
    fitted, later = TablePreprocessor().fit(CLEAN.assign(note=None)), CLEAN.assign(note="ill")
    expected = np.insert(TablePreprocessor().fit_transform(CLEAN), 4, 0, axis=1)
    np.testing.assert_array_equal(fitted.transform(later), expected)
    assert (later.note == "ill").all()
    fitted = TablePreprocessor().fit(np.array([[1, np.nan], [3, np.nan]]))
    assert fitted.transform(np.array([[3, 1e9]])).tolist() == [[1, 0]]


def test_a_mask_is_not_taken_for_positions():
    with pytest.raises(TypeError, match="boolean mask"):
        TablePreprocessor(categorical=[False, False, True]).fit(np.eye(3))


@pytest.mark.parametrize(
    "values", [["1st", "2nd"], ["3G", "4G"], ["18-25", "26-35"], ["Type 1", "Type 2"], ["+", "-"]]
)
def test_categories_may_have_digits(values):
    assert TablePreprocessor().fit(pd.DataFrame({"kind": values})).category_columns_ == [0]


def test_options():
    frame = pd.DataFrame({"x": [1, 2, 3, 4, 100], "one": 5, "zip": [7, 7, 8, 9, 9], "c": "same"})
    out = TablePreprocessor(
        categorical=["zip"], outlier_factor=1.5, scale=None, encoding="ordinal", drop_constant=True
    ).set_output(transform="pandas")
    assert out.fit_transform(frame).to_dict("list") == {
        "x": [1, 2, 3, 4, 7],
        "zip": [0, 0, 1, 2, 2],
    }


def test_a_tensor_with_a_column_of_categories():
    x = torch.tensor([[10, 1.0], [2, 3], [10, torch.nan]])
    out = TablePreprocessor(categorical=[0], scale="minmax").fit_transform(x)
    assert out.dtype == torch.float32
    assert out.tolist() == [[0, 0, 1], [1, 1, 0], [0.5, 0, 1]]


def test_the_output_feeds_pca():
    scores = pipeline.make_pipeline(TablePreprocessor(), mlfast.PCA(2)).fit_transform(CLEAN)
    assert (scores.shape, scores.dtype) == ((5, 2), np.float32)


@pytest.mark.parametrize(
    ("text", "options", "separator"),
    [
        ("site;mass\nnorth;1\nsouth;2\n", {}, ";"),
        ("site;mass\nnorth;1,5\nsouth;2,5\n", {}, ";"),
        ("site;mass, g;age\nnorth;1,5;3\n\nsouth;2,5;4\n", {}, ";"),
        ("site\tmass\nnorth\t1\nsouth\t\n", {}, r"\\t"),
        ("site|mass\nnorth|1\n", {}, r"\|"),
        ("site,mass\nnorth,1\n", {"sep": ";"}, ","),
        ("north;1\nsouth;2\n", {"header": None}, ";"),
    ],
)
def test_a_table_read_with_the_wrong_separator(text, options, separator):
    table = pd.read_csv(io.StringIO(text), **options)
    for call in (StandardScaler().fit, TablePreprocessor().fit(CLEAN).transform):
        with pytest.raises(ValueError, match=f"wrong separator.* sep='{separator}'"):
            call(table)


def test_excels_separator_line_is_no_header():
    with pytest.raises(ValueError, match="skiprows=1"):
        TablePreprocessor().fit(pd.read_csv(io.StringIO("sep=,\nsite,kind\nnorth,a\n")))


@pytest.mark.parametrize("name", ["tags", "city, state"])
def test_values_may_hold_separators(name):
    assert TablePreprocessor().fit_transform(pd.DataFrame({name: ["a;b, c", "d;e, f"]})).size == 4


def test_polars_needs_no_arrow():
    program = """
import datetime, sys
sys.modules["pyarrow"] = None
import polars as pl
from mlfast.preprocessing import TablePreprocessor, drop_missing
table = pl.DataFrame({
    "count": [1, None, 3],
    "is_new": [True, None, False],
    "day": [datetime.date(1970, 1, 2), None, datetime.date(1970, 1, 4)],
    "site": ["b", None, "a"],
    "kind": pl.Series(["4", None, "2"], dtype=pl.Categorical),
})
steps = TablePreprocessor(scale=None, encoding="ordinal").set_output(transform="polars")
print(steps.fit_transform(drop_missing(table)).rows(), steps.transform(table).row(1))
"""
    rows = [(1.0, 1.0, 86400.0, 1.0, 1.0), (3.0, 0.0, 259200.0, 0.0, 0.0)]
    assert run_python("-c", program) == f"{rows} {(2.0, 0.5, 172800.0, 2.0, 2.0)}\n"
