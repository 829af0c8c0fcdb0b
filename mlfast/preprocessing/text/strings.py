"""Checked texts, and what a word is."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

from mlfast.extras import require

# Marks belong to their letters, as do the joiners of Persian and of Indic scripts. An apostrophe
# or a middle dot between letters, and a separator between digits, do not end a word.
_LETTERS = r"[\p{L}\p{N}][\p{L}\p{M}\p{N}\u200c\u200d\u00ad]*"
WORD = rf"{_LETTERS}(?:(?:['’·׳״](?=\p{{L}})|(?<=\d)[.,:](?=\d)){_LETTERS})*"
#: A word, or any other character that is seen as one, such as an emoji.
TOKEN = rf"{WORD}|(?![\s\ufeff\u200b])\X"


@functools.cache
def compiled(pattern: str) -> Any:
    """A pattern of the `regex` module, which unlike `re` knows marks."""
    return require("regex", "text").compile(pattern)


def as_texts(texts: Iterable[str]) -> list[str]:
    """A list of strings. Anything else among them, such as None or NaN, raises."""
    is_one = isinstance(texts, (str, bytes, os.PathLike)) or not isinstance(texts, Iterable)
    if is_one or getattr(texts, "ndim", 1) != 1 or hasattr(texts, "columns"):
        raise TypeError(f"texts must be a list or a column of strings, got {texts!r:.60}")
    convert = getattr(texts, "to_pylist", None) or getattr(texts, "tolist", None)
    items = convert() if convert else list(texts)
    if not all(issubclass(kind, str) for kind in set(map(type, items))):
        position = next(i for i, item in enumerate(items) if not isinstance(item, str))
        raise TypeError(
            f"texts must be strings, got {items[position]!r:.60} at position {position}: "
            "drop it, or replace it with ''"
        )
    return items


def one_or_many(function: Callable[[list[str]], list[Any]], text: str | Iterable[str]) -> Any:
    """Apply a function of a list of texts to one text, or to many."""
    return function([text])[0] if isinstance(text, str) else function(as_texts(text))
