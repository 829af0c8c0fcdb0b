"""A convolutional classifier of token ids."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlfast.nn import ConvReLU1d
from mlfast.ops.checks import check_count, check_values, is_readable

# torch's default of 1 is noise that a rare word's few updates would never outgrow.
_EMBEDDING_SPREAD = 0.05
# Below this many positions in a batch, its padding costs less than more calls would.
_FEW_POSITIONS = 1 << 15
_SHORT = 32  # tokens: all texts up to this length run together


class TextClassifier(nn.Module):
    """Embeddings, convolutions with ReLU, the maximum over each text, and a linear layer.

    A text's logits do not depend on how much padding follows it.

    Parameters
    ----------
    vocab_size, n_classes : int
    pad_id : int
        The tokenizer's `pad_id_`.
    embedding_dim : int
    channels : int
        The filters of each size.
    kernel_sizes : sequence of int
        How many tokens a filter sees.
    dropout : float
        On the embeddings and before the last layer.

    Examples
    --------
    >>> TextClassifier(100, 2, pad_id=0)(torch.tensor([[5, 7, 9], [4, 0, 0]])).shape
    torch.Size([2, 2])
    """

    def __init__(
        self,
        vocab_size: int,
        n_classes: int,
        *,
        pad_id: int,
        embedding_dim: int = 64,
        channels: int = 64,
        kernel_sizes: Sequence[int] = (1, 3, 5),
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        sizes = [check_count("kernel_sizes", size, 1) for size in kernel_sizes]
        self.config = {
            "vocab_size": check_count("vocab_size", vocab_size, 1),
            "n_classes": check_count("n_classes", n_classes, 1),
            "pad_id": check_count("pad_id", pad_id, 0),
            "embedding_dim": check_count("embedding_dim", embedding_dim, 1),
            "channels": check_count("channels", channels, 1),
            "kernel_sizes": sizes,
            "dropout": dropout,
        }
        if pad_id >= vocab_size:
            raise ValueError(f"pad_id must be less than vocab_size={vocab_size}, got {pad_id}")
        check_count("the number of kernel_sizes", len(sizes), 1)

        self.pad_id = pad_id
        self.embedding = nn.Embedding(vocab_size, embedding_dim, padding_idx=pad_id)
        self.embedding.weight.detach().mul_(_EMBEDDING_SPREAD)
        self.dropout = nn.Dropout(dropout)
        self.convolutions = nn.ModuleList(
            ConvReLU1d(embedding_dim, channels, size, padding=size // 2) for size in sizes
        )
        self.head = nn.Linear(channels * len(sizes), n_classes)

    def forward(self, ids: Tensor) -> Tensor:
        """Return the logits of (batch, length) token ids."""
        if ids.ndim != 2 or ids.is_floating_point():
            raise ValueError(
                f"ids must be (batch, length) integers, got {tuple(ids.shape)} of {ids.dtype}"
            )
        ids = ids.long()
        is_grouped = is_readable(ids) and ids.numel() > _FEW_POSITIONS
        features = self._features_by_length(ids) if is_grouped else self._features(ids)
        return self.head(self.dropout(features))

    def _features_by_length(self, ids: Tensor) -> Tensor:
        """Texts within a factor of two in length run together, so one long text pads no others."""
        is_token = F.pad(ids != self.pad_id, (1, 0), value=True)
        lengths = ids.shape[1] - is_token.flip(1).byte().argmax(1)
        if 2 * lengths.sum() >= ids.numel():
            return self._features(ids)
        octaves = lengths.clamp(min=_SHORT).log2().ceil()
        groups = [(octaves == octave).nonzero()[:, 0] for octave in octaves.unique()]
        features = [self._features(ids[rows, : int(lengths[rows].max())]) for rows in groups]
        return torch.cat(features)[torch.cat(groups).argsort()]

    def _features(self, ids: Tensor) -> Tensor:
        # One more column gives a batch of empty texts something to take the maximum of.
        ids = F.pad(ids, (0, 1), value=self.pad_id)
        vocab_size = self.embedding.num_embeddings
        check_values(
            ((ids >= 0) & (ids < vocab_size)).all(), f"ids must be from 0 to {vocab_size - 1}"
        )
        is_token = (ids != self.pad_id)[:, None]
        signal = self.dropout(self.embedding(ids)).mT * is_token
        features = [
            (convolution(signal)[..., : ids.shape[1]] * is_token).max(2).values
            for convolution in self.convolutions
        ]
        return torch.cat(features, 1)
