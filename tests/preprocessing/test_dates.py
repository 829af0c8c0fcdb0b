"""Dates as text."""

import pandas as pd
import pytest

import mlfast
from mlfast.preprocessing import Imputer, StandardScaler, TablePreprocessor

MOMENTS = pd.to_datetime(["2024-02-01 00:05", "2024-11-23 12:30", None, "1965-09-05 17:00"])


def days(*texts):
    return pd.DataFrame({"mass": 1.0, "day": texts})


@pytest.mark.parametrize(
    "day",
    [
        *("%Y/%m/%d", "%Y.%m.%d", "%Y年%m月%d日", "%Y-%b-%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y"),
        *("%d-%m-%Y", "%d %B %Y", "%d-%b-%Y", "%b. %d, %Y", "%A, %B %dth %Y", " %a, %d %b %Y"),
    ],
)
@pytest.mark.parametrize("time", ["", " %H:%M", ", %I:%M:%S %p", " %H:%M:%S GMT", "T%H:%M+00:00"])
def test_dates_that_can_be_read_one_way(day, time):
    expected = Imputer().fit_transform(days(*(MOMENTS if time else MOMENTS.normalize())))
    steps = TablePreprocessor(impute="mean", scale=None, dtype="float64")
    assert steps.fit_transform(days(*MOMENTS.strftime(day + time))).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["03.03.2024", "01.02.2024"], "'01.02.2024' in row 1 may have the day or the month first"),
        (["23/11/2024", "11/23/2024"], "row 1 has the month first, but '23/11/2024' in row 0"),
        (["23/11/24", "24/11/25"], "looks like dates"),
        (["23 Mär 2024", "24 Okt 2024"], "looks like dates"),
        (["31 Feb 2024"], "impossible date"),
    ],
)
def test_dates_that_cannot(texts, message):
    with pytest.raises(ValueError, match=f"column 'day' .*{message}"):
        TablePreprocessor().fit(days(*texts))


@pytest.mark.parametrize("kind", [StandardScaler, TablePreprocessor])
@pytest.mark.parametrize(
    ("fitted", "other", "meant"),
    [("23/11/2024", "11/23/2024", "2024-02-01"), ("11/23/2024", "23/11/2024", "2024-01-02")],
)
def test_later_dates_are_read_in_the_fitted_order(kind, fitted, other, meant, tmp_path):
    mlfast.save(kind().fit(days(fitted, "05/06/2024")), tmp_path / "steps")
    steps = mlfast.load(tmp_path / "steps")
    reordered = days("01/02/2024")[["day", "mass"]]
    assert steps.transform(reordered).tolist() == steps.transform(days(meant)).tolist()
    with pytest.raises(ValueError, match="but the fitted dates had"):
        steps.transform(days(other))
