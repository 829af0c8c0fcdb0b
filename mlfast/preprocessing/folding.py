"""When two spellings are the same name, category or word."""

import unicodedata

_NARROWED = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}  # Ａ to A


def fold(text: str, ignore_case: bool = True) -> str:
    """`text` without differences of composition, of spacing and, by default, of case and width."""
    text = " ".join(text.split())
    if text.isascii():
        return text.lower() if ignore_case else text
    if ignore_case:
        text = unicodedata.normalize("NFD", text.translate(_NARROWED)).casefold()
    return unicodedata.normalize("NFC", text)
