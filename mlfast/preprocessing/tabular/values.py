"""What a pandas column holds, whatever its dtype: numbers, dates, durations or categories."""

import datetime
import decimal
import numbers
import re
from typing import Any, Literal, NamedTuple

import numpy as np

from mlfast.extras import require
from mlfast.preprocessing.tabular import dates

Kind = Literal["numbers", "dates", "durations", "categories"]

# These are never parsed. They tell when text is too doubtful to take as categories.
_NUMBER = re.compile(
    r"""
    [<>~(]? \s? [-+−]? [$€£¥₹]? \s? [-+−]?                           # bounds, signs, currencies
    [.,]? \d+ ([.,'’\s]\d+)* \.? ([eE][-+]?\d+)?                     # any country's separators
    ([$€£¥₹%‰] | °[CF]? | (?!st|nd|rd|th)[a-zµ/]{1,4} | \s\D{1,12})?  # a unit, but not 1st or 4G
    [-)]?
    | (?i: [-+]? inf(inity)?)
    """,
    re.VERBOSE,
)
_TIME = r"([T ]\d\d?:\d\d(:\d\d(\.\d+)?)?\s?(Z|[-+]\d\d:?\d\d)?)?"
_DAYS = (
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}",  # 01/02/2024
    r"\d\d?[- ][^\W\d]{3,9}[- ]\d{2,4}",  # 1 Feb 2024
    r"[^\W\d]{3,9} \d\d?, \d{4}",  # Feb 1, 2024
)
_DATE = re.compile(rf"({'|'.join(_DAYS)}){_TIME}(\s?[AaPp][Mm])?|\d\d?:\d\d(:\d\d)?")
_PLACEHOLDER = re.compile(r"(?i)n[./]?a\.?|nan|null|none|missing|unknown|#\D+0?!?|\W+")
_KINDS_OF_DTYPES: dict[str, Kind] = {
    **dict.fromkeys("biuf", "numbers"),
    "M": "dates",
    "m": "durations",
}


def pandas() -> Any:
    """The pandas module."""
    return require("pandas", "tables")


def _are_numbers(values: np.ndarray) -> bool:
    """A quick test for the usual case."""
    return pandas().api.types.infer_dtype(values) in ("floating", "integer", "mixed-integer-float")


def distinct(name: str, column: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's index into the distinct values, or -1 if it is missing, and those values.

    Blank text is missing.
    """
    if column.dtype.kind == "c":
        raise ValueError(f"column {name!r} must be real, got {column.dtype}")
    try:
        codes, uniques = column.factorize()
    except TypeError as error:
        raise TypeError(
            f"column {name!r} cannot be read ({error}): "
            "each argument must be a string, a number or a date"
        ) from None
    values = np.asarray(uniques)
    is_kept = ~pandas().isna(values)
    if values.dtype.kind in "OS" and not _are_numbers(values):
        texts = (v.decode(errors="backslashreplace") if isinstance(v, bytes) else v for v in values)
        values = np.fromiter(texts, object, len(values))
        is_kept &= np.array([not isinstance(v, str) or v.strip() != "" for v in values], bool)
    return np.append(np.where(is_kept, is_kept.cumsum() - 1, -1), -1)[codes], values[is_kept]


def declared_categories(name: str, column: Any) -> tuple[Any, bool]:
    """The categories that a column's dtype lists, if any, and whether it ranks them."""
    if not isinstance(column.dtype, pandas().CategoricalDtype):
        return (), False
    return distinct(name, column.dtype.categories)[1], column.dtype.ordered


def is_missing(name: str, column: Any) -> np.ndarray:
    """Whether each row holds nothing."""
    if column.dtype.kind in _KINDS_OF_DTYPES:
        return np.isnan(to_numbers(name, column).numbers)
    return distinct(name, column)[0] < 0


def _kind_of_value(value: Any) -> Kind:
    if isinstance(value, str):
        return "dates" if dates.ISO.fullmatch(value) or dates.match_date(value) else "categories"
    if isinstance(value, (datetime.timedelta, np.timedelta64, datetime.time)):
        return "durations"
    if isinstance(value, (numbers.Real, decimal.Decimal, np.bool_)):
        return "numbers"
    is_date = isinstance(value, (datetime.date, np.datetime64, pandas().Period))
    return "dates" if is_date else "categories"


def _kind_of_values(values: np.ndarray) -> Kind:
    if len(values) == 0 or _are_numbers(values):
        return "numbers"
    kinds = set(map(_kind_of_value, values))
    return kinds.pop() if len(kinds) == 1 else "categories"


def _is_plain_number(value: Any) -> bool:
    try:
        return np.isfinite(float(value))
    except (TypeError, ValueError):
        return False


def _cite(codes: np.ndarray, values: np.ndarray, index: int) -> str:
    return f"{str(values[index])!r} in row {np.argmax(codes == index)}"


def _culprit(codes: np.ndarray, values: np.ndarray) -> str:
    """The value that most likely kept a column from being read as numbers or dates."""
    odd = [i for i, value in enumerate(values) if _kind_of_value(value) == "categories"] or [0]
    index = next((i for i in odd if not _is_plain_number(values[i])), odd[0])
    return _cite(codes, values, index)


def holds_categories(name: str, column: Any) -> bool:
    """Whether a column is one of categories. Raises if it seems to be numbers or dates as text."""
    if column.dtype.kind in _KINDS_OF_DTYPES:
        return False
    if isinstance(column.dtype, pandas().CategoricalDtype):
        return True
    codes, values = distinct(name, column)
    if _kind_of_values(values) != "categories":
        return False

    texts = [str(value).strip() for value in values]
    tells = np.array([_PLACEHOLDER.fullmatch(text) is None for text in texts])
    rows = np.bincount(codes[codes >= 0]) * tells
    for likely, looks_so, remedy in (
        (
            "dates",
            lambda text: _DATE.fullmatch(text) or dates.match_date(text),
            "pandas.to_datetime and its format",
        ),
        ("numbers", _NUMBER.fullmatch, "read_csv's decimal, thousands and na_values"),
    ):
        matches = np.array([looks_so(text) is not None for text in texts])
        is_usual = 2 * matches.sum() >= tells.sum() or 2 * rows[matches].sum() >= rows.sum()
        if matches.any() and is_usual:
            raise ValueError(
                f"column {name!r} looks like {likely} but holds text, such as "
                f"{_culprit(codes, values)}: convert it (see {remedy}), or name it in `categorical`"
            )
    return True


def _seconds(kind: Kind, values: Any) -> np.ndarray:
    """Seconds, since 1970 in UTC for dates. No time zone means UTC."""
    if kind == "dates":
        index = pandas().DatetimeIndex(pandas().to_datetime(values, utc=True, format="ISO8601"))
        spans = index.tz_localize(None).to_numpy() - np.datetime64(0, "s")
    else:
        spans = pandas().TimedeltaIndex(pandas().to_timedelta(values)).to_numpy()
    # Whole seconds apart from the rest, so that every unit rounds alike.
    second = np.timedelta64(1, "s")
    whole = spans.astype(second.dtype)
    return whole / second + (spans - whole) / second


def _as_time(value: Any) -> Any:
    if isinstance(value, pandas().Period):
        return value.start_time
    return str(value) if isinstance(value, datetime.time) else value


def _as_dates(
    name: str, codes: np.ndarray, values: np.ndarray, order: dates.Order | None
) -> tuple[list[Any], dates.Order | None]:
    matches = [
        dates.match_date(v) if isinstance(v, str) and not dates.ISO.fullmatch(v) else None
        for v in values
    ]
    try:
        order = dates.settle_order(
            filter(None, matches), order, lambda text: _cite(codes, values, [*values].index(text))
        )
    except ValueError as error:
        raise ValueError(
            f"column {name!r} holds dates, of which {error}: convert it with pandas.to_datetime "
            "and its format"
        ) from None
    pairs = zip(values, matches, strict=True)
    return [dates.in_iso_form(parts, order) if parts else value for value, parts in pairs], order


class Reading(NamedTuple):
    """What a column holds, its values as float64, and the order of day and month in its text."""

    kind: Kind
    numbers: np.ndarray
    order: dates.Order | None = None


def to_numbers(name: str, column: Any, order: dates.Order | None = None) -> Reading:
    """Read a column, whose dates are known to have `order`, if given. Raises if it holds text."""
    kind = _KINDS_OF_DTYPES.get(column.dtype.kind)
    if kind == "numbers":
        return Reading(kind, column.to_numpy(np.float64, na_value=np.nan))
    if kind is not None:
        return Reading(kind, _seconds(kind, column))

    codes, values = distinct(name, column)
    kind = _kind_of_values(values)
    if kind == "categories":
        raise ValueError(
            f"column {name!r} must hold numbers or dates, got text such as "
            f"{_culprit(codes, values)}"
        )
    times, order = _as_dates(name, codes, values, order) if kind == "dates" else (values, None)
    try:
        converted = values if kind == "numbers" else _seconds(kind, [*map(_as_time, times)])
    except ValueError as error:
        raise ValueError(f"column {name!r} holds an impossible date: {error}") from None
    return Reading(kind, np.append(converted.astype(np.float64), np.nan)[codes], order)
