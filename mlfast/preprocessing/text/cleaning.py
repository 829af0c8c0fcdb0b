"""`clean_text` and `normalize_text`."""

import functools
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from mlfast.preprocessing.folding import fold
from mlfast.preprocessing.text.strings import TOKEN, WORD, as_texts, compiled, one_or_many

# A dash before a number is its sign, unless it joins the number to something: covid-19, 5%-7%.
# Chinese and Japanese put no space before a sign.
_JOINS = r"(?![\p{Han}\p{Hiragana}\p{Katakana}])[\p{L}\p{M}\p{N}\p{Pd}\p{Pe}%°]"
_SIGN = rf"(?:(?<!{_JOINS})|(?<=\d[eE]))[-‐‑‒–−﹣－](?=\p{{Sc}}?\.?\d)"
_POINT = r"(?<![\p{L}\p{M}\p{N}\p{Pe}.])\.(?=\d)"  # of .5
_MARK = r"[\p{P}$+<=>^`|~\ufeff\u200b]"
# Words are matched too, so that the punctuation inside them is passed over.
_PUNCTUATION = rf"(?:{WORD}|{_SIGN}\$?|{_POINT})(*SKIP)(*FAIL)|{_MARK}"
# scikit-learn's list has these, but without them a sentence says the opposite.
_NEGATIONS = {"cannot", "neither", "never", "no", "nobody", "none", "nor", "not", "nothing"}


def _key(text: str, ignore_case: bool = True) -> str:
    return fold(text, ignore_case).replace("’", "'")


def _stop_keys(stop_words: str | Iterable[str] | None) -> set[str]:
    if stop_words is None:
        return set()
    if not isinstance(stop_words, str):
        return set(map(_key, as_texts(stop_words)))
    if stop_words.lower() != "english":
        raise ValueError(f"stop_words must be 'english' or a list of words, got {stop_words!r}")
    return set(ENGLISH_STOP_WORDS) - _NEGATIONS


def clean_text(
    text: str | Iterable[str],
    *,
    lowercase: bool = True,
    remove_punctuation: bool = True,
    stop_words: str | Iterable[str] | None = None,
) -> Any:
    """Return a text, or a list of them, in Unicode's composed form and with single spaces.

    Letters, marks and digits of every script are kept, and so are emoji.

    Parameters
    ----------
    text : str or iterable of str
    lowercase : bool
    remove_punctuation : bool
        What is inside a word or a number stays, as in "don't" and "3.5", and so does a minus sign.
    stop_words : "english" or iterable of str, optional
        Words to remove, in any case. "english" is scikit-learn's list without the negations.

    Examples
    --------
    >>> clean_text("The café ISN’T worth 3.5 stars!", stop_words="english")
    "café isn't worth 3.5 stars"
    """
    stops = _stop_keys(stop_words)

    @functools.cache
    def unless_stop(word: str) -> str:
        return " " if _key(word) in stops else word

    def clean(text: str) -> str:
        text = unicodedata.normalize("NFC", text.lower() if lowercase else text)
        if remove_punctuation:
            text = compiled(_PUNCTUATION).sub(" ", text).replace("’", "'")
        if stops:
            text = compiled(WORD).sub(lambda word: unless_stop(word[0]), text)
        return " ".join(text.split())

    return one_or_many(lambda texts: [*map(clean, texts)], text)


class _Synonyms:
    """Finds phrases by looking tokens up, in a time that does not depend on their number."""

    def __init__(self, synonyms: Mapping[str, str], ignore_case: bool) -> None:
        self.key = functools.cache(functools.partial(_key, ignore_case=ignore_case))
        self.replacements, self.longest = dict[str, str](), dict[str, int]()
        for phrase, replacement in synonyms.items():
            are_texts = isinstance(phrase, str) and isinstance(replacement, str)
            if not are_texts or not (tokens := compiled(TOKEN).findall(phrase)):
                raise ValueError(
                    f"synonyms must map words to text, got {phrase!r}: {replacement!r}"
                )
            other = self.replacements.setdefault(self.key(phrase), replacement)
            if other != replacement:
                raise ValueError(f"synonyms map {phrase!r} to both {other!r} and {replacement!r}")
            first = self.key(tokens[0])
            self.longest[first] = max(self.longest.get(first, 0), len(tokens))

    def replace(self, text: str) -> str:
        tokens, parts, done = list(compiled(TOKEN).finditer(text)), list[str](), 0
        for index, token in enumerate(tokens):
            reach = self.longest.get(self.key(token[0]), 0) if token.start() >= done else 0
            for last in reversed(tokens[index : index + reach]):
                phrase = self.key(text[token.start() : last.end()])
                if phrase in self.replacements:
                    parts += text[done : token.start()], self.replacements[phrase]
                    done = last.end()
                    break
        return "".join([*parts, text[done:]])


def normalize_text(
    text: str | Iterable[str], synonyms: Mapping[str, str], *, ignore_case: bool = True
) -> Any:
    """Replace whole words and phrases in a text, or in a list of them, and change nothing else.

    The longest phrase wins. A replacement is inserted as it is, and is not replaced again.

    Examples
    --------
    >>> normalize_text("Really nice. Nicely done.", {"nice": "good", "really nice": "great"})
    'great. Nicely done.'
    """
    replace = _Synonyms(synonyms, ignore_case).replace
    return one_or_many(lambda texts: [*map(replace, texts)], text)
