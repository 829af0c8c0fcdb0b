import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import compose, impute, pipeline, preprocessing

from benchmarks.race import OURS, first_calls, race
from mlfast.preprocessing import Imputer, IQRFilter, MinMaxScaler, StandardScaler, TablePreprocessor

TARGET_SHAPE = (2_000_000, 50)
COLUMNS = pl.all()
SCALERS = {
    "z-score": (
        StandardScaler,
        preprocessing.StandardScaler,
        (COLUMNS - COLUMNS.mean()) / COLUMNS.std(ddof=0),
    ),
    "min-max": (
        MinMaxScaler,
        preprocessing.MinMaxScaler,
        (COLUMNS - COLUMNS.min()) / (COLUMNS.max() - COLUMNS.min()),
    ),
}
FORMS = {
    "row-major": np.ascontiguousarray,
    "column-major": np.asfortranarray,
    "DataFrame": pd.DataFrame,
    "float64": lambda x: x.astype(np.float64),
    "int32": lambda x: (100 * x).astype(np.int32),
}
OTHER_TABLES = [
    (TARGET_SHAPE, "column-major"),
    (TARGET_SHAPE, "DataFrame"),
    ((500_000, 50), "float64"),
    ((500_000, 50), "int32"),
    ((10_000_000, 3), "row-major"),
    ((200, 20_000), "row-major"),
    ((20_000, 20), "row-major"),
    ((300, 8), "row-major"),
]


def table(shape=TARGET_SHAPE, missing=0.0):
    random = np.random.default_rng(0)
    x = random.standard_normal(shape, np.float32) * 3 + 1
    x[random.random(shape, np.float32) < missing] = np.nan
    return x


def same_table(ours, theirs):
    # The peers sum millions of float32 values in float32.
    difference = np.abs(np.asarray(ours) - np.asarray(theirs))
    assert difference.max() < 1e-3


def polars_peers(x, expression):
    """Eagerly and on each engine. Polars marks a gap by null, and not by NaN."""
    frame = pl.DataFrame(np.asarray(x), orient="row").fill_nan(None)

    def on(engine):
        return lambda: frame.lazy().select(expression).collect(engine=engine)

    peers = {"Polars, in-memory engine": on("in-memory")}
    if x.shape[1] <= 1000:  # the default engine streams, in memory that grows with this squared
        peers |= {"Polars": lambda: frame.select(expression), "Polars, streaming": on("streaming")}
    return peers


def scaler_peers(name, x):
    """Each peer gets the data in its own format, made beforehand."""
    _, theirs, expression = SCALERS[name]
    by_columns = np.asfortranarray(x)
    return {
        "scikit-learn": {
            "scikit-learn": lambda: theirs().fit_transform(x),
            "scikit-learn, column-major": lambda: theirs().fit_transform(by_columns),
        },
        "Polars": polars_peers(x, expression),
    }


def imputer_peers(x, strategy="mean"):
    frame = pd.DataFrame(np.asfortranarray(x), copy=False)
    statistic = getattr(COLUMNS, strategy)()
    return {
        "pandas": lambda: frame.fillna(getattr(frame, strategy)()),
        "scikit-learn": lambda: impute.SimpleImputer(strategy=strategy).fit_transform(frame),
        **polars_peers(x, COLUMNS.fill_null(statistic)),
    }


def bounds_contenders(x):
    frame = pd.DataFrame(np.asfortranarray(x), copy=False)

    def ours():
        fitted = IQRFilter().fit(x)
        return fitted.upper_ - fitted.lower_

    quartiles = COLUMNS.quantile([0.25, 0.75], "linear")
    # The bounds lie four interquartile ranges apart.
    return {
        OURS: ours,
        "pandas": lambda: 4 * frame.quantile([0.25, 0.75]).diff().iloc[1],
        "scikit-learn": lambda: (
            4 * preprocessing.RobustScaler(with_centering=False).fit(frame).scale_
        ),
        **polars_peers(x, quartiles.list.diff().list.last() * 4),
    }


@pytest.mark.parametrize(("peer", "target"), [("scikit-learn", 6), ("Polars", 1.2)])
@pytest.mark.parametrize("name", SCALERS)
def test_scaler(benchmark, name, peer, target):
    x = table()
    contenders = {OURS: lambda: SCALERS[name][0]().fit_transform(x), **scaler_peers(name, x)[peer]}
    work = f"{name} scaling, against {peer}"
    race(benchmark, "preprocessing tables", work, contenders, same_table, target=target)


def test_first_scaling(benchmark):
    x = table()
    peers = scaler_peers("z-score", x)
    contenders = {OURS: lambda: StandardScaler().fit_transform(x), **peers["Polars"]}
    work, meter = "z-score scaling, against Polars, first call", first_calls(x.nbytes)
    race(benchmark, "preprocessing tables", work, contenders, same_table, meter=meter, rounds=3)


@pytest.mark.parametrize("form", ["row-major", "column-major"])
def test_min_max_of_the_same_array(benchmark, form):
    x = FORMS[form](table())
    contenders = {
        OURS: lambda: MinMaxScaler().fit_transform(x),
        "scikit-learn": lambda: preprocessing.MinMaxScaler().fit_transform(x),
    }
    work = f"min-max scaling, both {form}"
    race(benchmark, "preprocessing tables", work, contenders, same_table)


@pytest.mark.parametrize(("strategy", "target"), [("mean", 4), ("median", None)])
def test_imputer(benchmark, strategy, target):
    x = table(missing=0.05)
    contenders = {OURS: lambda: Imputer(strategy).fit_transform(x), **imputer_peers(x, strategy)}
    if strategy == "median":
        del contenders["scikit-learn"]  # which sorts masked arrays, far more slowly than pandas
    work = f"{strategy} imputation"
    race(benchmark, "preprocessing tables", work, contenders, same_table, target=target)


def test_first_imputation(benchmark):
    x = table(missing=0.05)
    contenders = {OURS: lambda: Imputer().fit_transform(x), **imputer_peers(x)}
    work, meter = "mean imputation, first call", first_calls(x.nbytes)
    race(benchmark, "preprocessing tables", work, contenders, same_table, meter=meter, rounds=3)


def test_iqr_bounds(benchmark):
    contenders = bounds_contenders(table())
    race(benchmark, "preprocessing tables", "IQR bounds", contenders, same_table, target=4)


@pytest.mark.parametrize(("shape", "form"), OTHER_TABLES, ids=str)
def test_z_score_of_other_tables(benchmark, shape, form):
    x = FORMS[form](table(shape))
    contenders = {OURS: lambda: StandardScaler().fit_transform(x)}
    for peers in scaler_peers("z-score", x).values():
        contenders |= peers
    work = "z-score, {:,} × {:,}, {}".format(*shape, form)
    race(benchmark, "preprocessing other tables", work, contenders, same_table, rounds=3)


@pytest.mark.parametrize(("shape", "form"), OTHER_TABLES[2:], ids=str)
def test_iqr_bounds_of_other_tables(benchmark, shape, form):
    contenders = bounds_contenders(FORMS[form](table(shape)))
    work = "IQR bounds, {:,} × {:,}, {}".format(*shape, form)
    race(benchmark, "preprocessing other tables", work, contenders, same_table, rounds=3)


def test_table_preprocessor(benchmark):
    frame = pd.DataFrame(table((200_000, 20), missing=0.05)).add_prefix("number")
    numbers, words = list(frame), np.array([f"kind {letter}" for letter in "abcdefgh"])
    for index in range(5):
        frame[f"category{index}"] = np.random.default_rng(index).choice(words, len(frame))
    steps = impute.SimpleImputer(strategy="median"), preprocessing.StandardScaler()
    theirs = compose.make_column_transformer(
        (pipeline.make_pipeline(*steps), numbers),
        remainder=preprocessing.OneHotEncoder(sparse_output=False, dtype=np.float32),
    )
    contenders = {
        OURS: lambda: TablePreprocessor().fit_transform(frame),
        "scikit-learn": lambda: theirs.fit_transform(frame),
    }
    work = "TablePreprocessor, 200,000 × (20 numbers + 5 texts)"
    race(benchmark, "preprocessing other tables", work, contenders, same_table, rounds=3)
