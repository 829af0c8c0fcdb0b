"""What the tokenizers share."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from mlfast.kernels.garbage import garbage_collection_paused
from mlfast.ops.checks import check_count
from mlfast.preprocessing.text.strings import as_texts, one_or_many
from mlfast.sklearn_internals import Estimator


def _padded(rows: Sequence[Any], pad_id: int) -> Tensor:
    """Rows of ids as an int64 matrix, as wide as the longest and at least 1."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    matrix = np.full((len(rows), lengths.max(initial=1)), pad_id, np.int64)
    is_token = np.arange(matrix.shape[1]) < lengths[:, None]
    matrix[is_token] = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
    return torch.from_numpy(matrix)


class Tokenizer(TransformerMixin, Estimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Subclasses learn, encode and decode lists that have been checked."""

    max_length: int | None
    vocab_size_: int
    pad_id_: int
    unknown_id_: int

    def _learn(self, texts: list[str]) -> None:
        raise NotImplementedError

    def _encode(self, texts: list[str]) -> list[list[int]]:
        raise NotImplementedError

    def _decode(self, ids: list[int]) -> str:
        raise NotImplementedError

    def fit(self, X: Iterable[str], y: Any = None) -> Self:
        """Learn the vocabulary from the training texts."""
        self._check_parameters()
        texts = as_texts(X)
        if not any(map(str.strip, texts)):
            raise ValueError("texts must have a word to learn from, but all are empty")
        self._learn(texts)
        return self

    def encode(self, text: str | Iterable[str]) -> Any:
        """Return the ids of a text as a list, or a list of those of many texts."""
        check_is_fitted(self)
        return one_or_many(self._truncated, text)

    def decode(self, ids: Any) -> Any:
        """Return the text of a row of ids, or a list of those of many rows. Padding is left out."""
        check_is_fitted(self)
        ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if ids and np.ndim(ids[0]) > 0:
            return [*map(self.decode, ids)]
        for token in ids:
            if check_count("an id", token, 0) >= self.vocab_size_:
                raise ValueError(f"an id must be less than {self.vocab_size_}, got {token}")
        return self._decode([int(token) for token in ids if token != self.pad_id_])

    def transform(self, X: Iterable[str]) -> Tensor:
        """Return the texts' ids as one int64 matrix, padded on the right to the longest."""
        return _padded(self.encode(as_texts(X)), self.pad_id_)

    def fit_transform(self, X: Iterable[str], y: Any = None) -> Tensor:
        """`fit` and then `transform`, reading `X` once."""
        texts = as_texts(X)
        return self.fit(texts).transform(texts)

    @garbage_collection_paused()  # which a list for each text would set off for a third of the time
    def _truncated(self, texts: list[str]) -> list[list[int]]:
        rows = self._encode(texts)
        return rows if self.max_length is None else [row[: self.max_length] for row in rows]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.two_d_array = True, False
        return tags
