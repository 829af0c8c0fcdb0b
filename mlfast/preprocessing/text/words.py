"""`WordTokenizer`."""

import collections
import itertools
import numbers
import unicodedata
from collections.abc import Iterable
from typing import Any, ClassVar

from mlfast.preprocessing.text.strings import TOKEN, compiled, one_or_many
from mlfast.preprocessing.text.tokenizer import Tokenizer
from mlfast.sklearn_internals import Interval

_SPECIAL = ["<pad>", "<unk>"]  # no text gives these: it would be three tokens


class WordTokenizer(Tokenizer):
    """Number the words, punctuation marks and symbols of the training texts, most frequent first.

    Id 0 is padding, and 1 stands for every unknown token. For scripts that put no spaces between
    words, use `SubwordTokenizer`.

    Parameters
    ----------
    vocab_size : int, optional
        The most ids to use, with those two.
    min_count : int
        Rarer tokens are unknown.
    lowercase : bool
    max_length : int, optional
        Cut each text's ids to this many.

    Attributes
    ----------
    tokens_ : list of str
        The token of each id.
    vocabulary_ : dict
        The id of each token.
    vocab_size_, pad_id_, unknown_id_ : int

    Examples
    --------
    >>> tokenizer = WordTokenizer().fit(["Good food.", "Good!"])
    >>> tokenizer.transform(["good bad food", ""])
    tensor([[2, 1, 5],
            [0, 0, 0]])
    """

    _constraints: ClassVar = {
        "vocab_size": [Interval(numbers.Integral, len(_SPECIAL) + 1, None, closed="left"), None],
        "min_count": [Interval(numbers.Integral, 1, None, closed="left")],
        "lowercase": ["boolean"],
        "max_length": [Interval(numbers.Integral, 1, None, closed="left"), None],
    }

    def __init__(
        self,
        vocab_size: int | None = None,
        *,
        min_count: int = 1,
        lowercase: bool = True,
        max_length: int | None = None,
    ) -> None:
        self.vocab_size = vocab_size
        self.min_count = min_count
        self.lowercase = lowercase
        self.max_length = max_length

    def tokenize(self, text: str | Iterable[str]) -> Any:
        """Return the tokens of a text as a list, or a list of those of many texts."""
        return one_or_many(lambda texts: [*map(self._split, texts)], text)

    def _split(self, text: str) -> list[str]:
        text = unicodedata.normalize("NFC", text.lower() if self.lowercase else text)
        return compiled(TOKEN).findall(text.replace("’", "'"))

    def _learn(self, texts: list[str]) -> None:
        counts = collections.Counter(itertools.chain.from_iterable(map(self._split, texts)))
        known = sorted(token for token, count in counts.items() if count >= self.min_count)
        known.sort(key=counts.__getitem__, reverse=True)
        self.tokens_ = [*_SPECIAL, *known][: self.vocab_size]
        self.vocabulary_ = {token: index for index, token in enumerate(self.tokens_)}
        self.vocab_size_, self.pad_id_, self.unknown_id_ = len(self.tokens_), 0, 1

    def _encode(self, texts: list[str]) -> list[list[int]]:
        find, unknown = self.vocabulary_.get, itertools.repeat(self.unknown_id_)
        return [[*map(find, self._split(text), unknown)] for text in texts]

    def _decode(self, ids: list[int]) -> str:
        return " ".join(self.tokens_[index] for index in ids)
