"""When two spellings are the same name, category or word."""

import unicodedata


def fold(text: str, ignore_case: bool = True) -> str:
    """`text` without differences of Unicode composition, of spacing and, by default, of case."""
    text = " ".join(text.split())
    if ignore_case:
        text = unicodedata.normalize("NFD", text).casefold()
    return unicodedata.normalize("NFC", text)
