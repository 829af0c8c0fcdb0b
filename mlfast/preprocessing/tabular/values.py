"""What a pandas column holds, whatever its dtype: numbers, dates, durations or categories."""

import datetime
import decimal
import numbers
import re
from typing import Any, Literal

import numpy as np

from mlfast.extras import require

Kind = Literal["numbers", "dates", "durations", "categories"]

# Only _ISO_DATE is ever parsed. The others tell when text is too doubtful to take as categories.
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
_ISO_DATE = re.compile(rf"\d{{4}}-\d\d-\d\d{_TIME}")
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


def is_missing(name: str, column: Any) -> np.ndarray:
    """Whether each row holds nothing."""
    if column.dtype.kind in _KINDS_OF_DTYPES:
        return np.isnan(to_numbers(name, column)[1])
    return distinct(name, column)[0] < 0


def _kind_of_value(value: Any) -> Kind:
    if isinstance(value, str):
        return "dates" if _ISO_DATE.fullmatch(value.strip()) else "categories"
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


def _culprit(codes: np.ndarray, values: np.ndarray) -> str:
    """The value that most likely kept a column from being read as numbers or dates."""
    odd = [i for i, value in enumerate(values) if _kind_of_value(value) == "categories"] or [0]
    index = next((i for i in odd if not _is_plain_number(values[i])), odd[0])
    return f"{str(values[index])!r} in row {np.argmax(codes == index)}"


def holds_categories(name: str, column: Any) -> bool:
    """Whether a column is one of categories. Raises if it seems to be numbers or dates as text."""
    if column.dtype.kind in _KINDS_OF_DTYPES:
        return False
    codes, values = distinct(name, column)
    kind = _kind_of_values(values)
    if kind != "categories":
        return kind == "numbers" and isinstance(column.dtype, pandas().CategoricalDtype)

    texts = [str(value).strip() for value in values]
    tells = np.array([_PLACEHOLDER.fullmatch(text) is None for text in texts])
    rows = np.bincount(codes[codes >= 0]) * tells
    for likely, pattern, remedy in (
        ("dates", _DATE, "pandas.to_datetime and its format"),
        ("numbers", _NUMBER, "read_csv's decimal, thousands and na_values"),
    ):
        matches = np.array([pattern.fullmatch(text) is not None for text in texts])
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
        dates = pandas().DatetimeIndex(pandas().to_datetime(values, utc=True, format="ISO8601"))
        spans = dates.tz_localize(None).to_numpy() - np.datetime64(0, "s")
    else:
        spans = pandas().TimedeltaIndex(pandas().to_timedelta(values)).to_numpy()
    # Whole seconds apart from the rest, so that every unit rounds alike.
    second = np.timedelta64(1, "s")
    whole = spans.astype(second.dtype)
    return whole / second + (spans - whole) / second


def _as_time(value: Any) -> Any:
    if isinstance(value, pandas().Period):
        return value.start_time
    return str(value).strip() if isinstance(value, (str, datetime.time)) else value


def to_numbers(name: str, column: Any) -> tuple[Kind, np.ndarray]:
    """Return what a column holds, and its values as float64. Raises if it holds text."""
    kind = _KINDS_OF_DTYPES.get(column.dtype.kind)
    if kind == "numbers":
        return kind, column.to_numpy(np.float64, na_value=np.nan)
    if kind is not None:
        return kind, _seconds(kind, column)

    codes, values = distinct(name, column)
    kind = _kind_of_values(values)
    if kind == "categories":
        raise ValueError(
            f"column {name!r} must hold numbers or dates, got text such as "
            f"{_culprit(codes, values)}"
        )
    try:
        converted = values if kind == "numbers" else _seconds(kind, [*map(_as_time, values)])
    except ValueError as error:
        raise ValueError(f"column {name!r} holds an impossible date: {error}") from None
    return kind, np.append(converted.astype(np.float64), np.nan)[codes]
