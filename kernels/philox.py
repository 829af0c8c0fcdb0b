"""Philox4x32-10, the counter-based generator of Salmon, Moraes, Dror and Shaw (SC 2011).

Only integer operators are used, so this one definition runs on Python integers, on int64 tensors
and, compiled, on vectors.
"""

from typing import Any

WORD = 0xFFFFFFFF
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10


def philox(counter: tuple[Any, Any, Any, Any], key: tuple[Any, Any]) -> tuple[Any, Any, Any, Any]:
    """Return four random 32-bit words for four counter words and two key words.

    Words are held in 64 bits, so that one multiplication gives both halves of a product. The upper
    halves collect junk, which is masked off where it would matter.
    """
    c0, c1, c2, c3 = counter
    k0, k1 = key
    for _ in range(_ROUNDS):
        p0, p2 = (c0 & WORD) * _MULTIPLIERS[0], (c2 & WORD) * _MULTIPLIERS[1]
        c0, c1, c2, c3 = (p2 >> 32 & WORD) ^ c1 ^ k0, p2, (p0 >> 32 & WORD) ^ c3 ^ k1, p0
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return c0 & WORD, c1 & WORD, c2 & WORD, c3 & WORD
