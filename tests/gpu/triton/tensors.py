import torch


def spread_out(tensor, strides, device):
    """A copy with these strides. The gaps are never touched, so gigabytes of them cost nothing."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, strides, strict=True))
    storage = torch.UntypedStorage((last + 1) * tensor.element_size(), device=device)
    empty = torch.empty(0, dtype=tensor.dtype, device=device)
    return empty.set_(storage, 0, tensor.shape, strides).copy_(tensor)
