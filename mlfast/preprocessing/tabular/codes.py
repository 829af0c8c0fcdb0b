"""Which category a value belongs to.

Text is a code as it is spelt, so "250" and "250.0" are two. A typed value, such as a number or a
date, has lost its spelling, so it belongs to the category that means the same.
"""

import collections
import datetime
import decimal
import functools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from mlfast.preprocessing.folding import fold
from mlfast.preprocessing.tabular import dates
from mlfast.preprocessing.tabular.values import pandas

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_DURATION = re.compile(r"-?\d+ (days \+?[\d:.]+|days?, [\d:.]+|(milli|micro|nano)?seconds)")
_TRUTH = {"true": decimal.Decimal(1), "false": decimal.Decimal(0)}


def spelling(value: Any) -> str:
    """A value as text."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, (datetime.date, np.datetime64)):
        return str(pandas().Timestamp(value)).removesuffix(" 00:00:00")
    if isinstance(value, (datetime.timedelta, np.timedelta64)):
        return str(pandas().Timedelta(value))
    if isinstance(value, decimal.Decimal):
        return re.sub(r"\.0*$|(\.\d*[1-9])0+$", r"\1", f"{value:f}")
    if isinstance(value, (float, np.floating)) and value.is_integer():
        return str(int(value))
    return str(value)


def typed_spelling(value: Any) -> str | None:
    """None for text, and else the spelling with all digits: float32's 0.1 is 0.10000000149…"""
    if isinstance(value, str):
        return None
    return spelling(float(value) if isinstance(value, np.floating) else value)


def meaning(text: str) -> Hashable:
    """The number, instant or duration that a spelling stands for, or else the spelling."""
    if _NUMBER.fullmatch(text):
        return decimal.Decimal(text)
    try:
        if (parts := dates.match_date(text)) and not dates.is_open(parts):
            instant = pandas().Timestamp(dates.in_iso_form(parts))
            return instant.tz_convert(None) if instant.tz else instant
        if _DURATION.fullmatch(text):
            return pandas().Timedelta(text)
    except ValueError:  # no such day
        return text
    return _TRUTH.get(text.lower(), text)


def _places(keys: Sequence[Hashable]) -> dict[Hashable, list[int]]:
    places = collections.defaultdict[Hashable, list[int]](list)
    for place, key in enumerate(keys):
        places[key].append(place)
    return places


class Codes:
    """One column's categories: the `spelling` and the `typed_spelling` of each."""

    def __init__(self, spellings: list[str], typed: list[str | None], ignore_case: bool) -> None:
        self.spellings, self.typed = spellings, typed
        self.fold = functools.partial(fold, ignore_case=ignore_case)
        self._tables = dict[Any, dict[Hashable, list[int]]]()

    def find(self, name: str, value: Any) -> int:
        """The place of a value's category, or the one after the last. Raises if several fit."""
        is_text = isinstance(value, str)
        places = self._of_text(value.strip()) if is_text else self._of_typed(value)
        if len(places) > 1:
            raise ValueError(
                f"column {name!r} holds {spelling(value)}, which may be any of the categories "
                f"{[self.spellings[place] for place in places]}: read it with the dtype that it "
                "had when fitted, and keep its spelling"
            )
        return places[0] if places else len(self.spellings)

    def _spelt_like(self, key: Callable[[str], Hashable], wanted: Hashable) -> list[int]:
        """The categories for whose spelling `key` gives `wanted`."""
        if key not in self._tables:
            self._tables[key] = _places([*map(key, self.spellings)])
        return self._tables[key].get(wanted, [])

    def _only_typed(self, places: list[int]) -> list[int]:
        return [place for place in places if self.typed[place] is not None]

    @functools.cached_property
    def _by_all_digits(self) -> dict[Hashable, list[int]]:
        return _places(self.typed)

    def _of_text(self, text: str) -> list[int]:
        return (
            self._spelt_like(str, text)
            or self._spelt_like(self.fold, self.fold(text))
            or self._only_typed(self._spelt_like(meaning, meaning(text)))
            or self._fitted_as_float32(text)
        )

    def _fitted_as_float32(self, text: str) -> list[int]:
        """The category that is this number but for the digits that float32 dropped."""
        single = _rounding(np.dtype(np.float32))(text)
        places = self._by_all_digits.get(typed_spelling(single), []) if single else []
        return [place for place in places if self.typed[place] != self.spellings[place]]

    def _of_typed(self, value: Any) -> list[int]:
        is_float = isinstance(value, (float, np.floating))
        places = (
            (is_float and self._spelt_like(_rounding(np.dtype(type(value))), value))
            or self._by_all_digits.get(typed_spelling(value))
            or self._spelt_like(meaning, meaning(spelling(value)))
        )
        return self._only_typed(places) or places or self._of_text(spelling(value))


@functools.cache
def _rounding(precision: np.dtype) -> Callable[[str], Hashable]:
    """What a float of this type keeps of a spelling's number."""

    @np.errstate(over="ignore")
    def rounded(text: str) -> Hashable:
        return precision.type(text) if _NUMBER.fullmatch(text) else None

    return rounded
