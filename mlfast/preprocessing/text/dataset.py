"""`TextDataset`."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from mlfast.arrays import as_tensor, check_finite
from mlfast.preprocessing.text.strings import as_texts
from mlfast.preprocessing.text.tokenizer import Tokenizer


class TextDataset(Dataset[tuple[Tensor, ...]]):
    """Encoded texts and their labels, padded batch by batch.

    An item is `(ids, label)`, or `(ids,)` without labels. `Trainer` and a plain `DataLoader` get
    padded batches. Where other Datasets wrap it, such as `ConcatDataset`, pass `collate` as the
    loader's `collate_fn`.

    Parameters
    ----------
    texts : iterable of str
    labels : numbers, optional
    tokenizer : WordTokenizer or SubwordTokenizer
        Fitted already, on the training texts alone.

    Examples
    --------
    >>> from mlfast.preprocessing import WordTokenizer
    >>> texts = ["good", "not good"]
    >>> data = TextDataset(texts, [1, 0], tokenizer=WordTokenizer().fit(texts))
    >>> next(iter(torch.utils.data.DataLoader(data, batch_size=2)))
    [tensor([[2, 0],
            [3, 2]]), tensor([1, 0])]
    """

    def __init__(self, texts: Iterable[str], labels: Any = None, *, tokenizer: Tokenizer) -> None:
        rows = tokenizer.encode(as_texts(texts))
        self.pad_id = tokenizer.pad_id_
        # Two tensors, which unlike lists are not copied page by page into a loader's workers.
        self.ids = torch.from_numpy(np.fromiter(itertools.chain.from_iterable(rows), np.int64))
        self.offsets = torch.tensor([0, *map(len, rows)]).cumsum(0)
        self.labels = None if labels is None else as_tensor("labels", labels).clone()
        if self.labels is not None:
            if self.labels.shape[:1] != (len(rows),):
                raise ValueError(
                    f"labels must have an entry for each of {len(rows)} texts, "
                    f"got shape {tuple(self.labels.shape)}"
                )
            check_finite("labels", self.labels)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        index = range(len(self))[index]
        start, stop = self.offsets[index : index + 2].tolist()
        ids = self.ids[start:stop]
        return (ids,) if self.labels is None else (ids, self.labels[index])

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Tensor, ...]]:
        """Items of one length, which a DataLoader asks for and can then stack by itself."""
        return list(zip(*self.collate([self[index] for index in indices]), strict=True))

    def collate(self, items: Sequence[tuple[Tensor, ...]]) -> list[Tensor]:
        """Return a batch: the ids, padded on the right to the longest, and the labels if any."""
        ids, *labels = zip(*items, strict=True)
        matrix = pad_sequence(list(ids), batch_first=True, padding_value=self.pad_id)
        return [matrix, *map(torch.stack, labels)]
