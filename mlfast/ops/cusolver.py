"""torch's eigensolvers on a GPU, given only what cuSOLVER accepts."""

import torch
from torch import Tensor

from mlfast.ops.dispatch.internals import is_exporting

# cuSOLVER refuses batches from about 32,000 on, and its workspace is many times the input.
_MOST_MATRICES = 1 << 13
_MOST_ENTRIES = 1 << 26


def _scaled_chunks(a: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    """Matrices near 1, whose squares stay in range, and the factors that undo that.

    They keep their upper triangles, which the solver ignores but torch's derivative does not.
    """
    n = a.shape[-1]
    a, tiny = a.reshape(-1, n, n), torch.finfo(a.dtype).tiny
    peaks = a.detach().tril().abs().amax((1, 2))
    scales = peaks.clamp(tiny, 1 / tiny).log2().floor().exp2()[:, None]
    scaled, most = a / scales[..., None], max(1, min(_MOST_MATRICES, _MOST_ENTRIES // (n * n)))
    if is_exporting() or scaled.shape[0] <= most:  # an export's batch may vary
        return (scaled,), scales
    return scaled.split(most), scales


def _joined(chunks: list[Tensor]) -> Tensor:
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks)


def eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.linalg.eigh`, for any number of matrices of any scale."""
    chunks, scales = _scaled_chunks(a)
    solved = [torch.linalg.eigh(chunk) for chunk in chunks]
    values = _joined([values for values, _ in solved]) * scales
    rows = _joined([vectors.mT for _, vectors in solved])
    return values.view(a.shape[:-1]), rows.view(a.shape).mT


def eigvalsh(a: Tensor) -> Tensor:
    """`torch.linalg.eigvalsh`, for any number of matrices of any scale."""
    chunks, scales = _scaled_chunks(a)
    return (_joined([torch.linalg.eigvalsh(chunk) for chunk in chunks]) * scales).view(a.shape[:-1])
