"""The way from tensors to the CUDA extension, which takes addresses and strides."""

import importlib
from typing import Any

import torch
from torch import Tensor


def load() -> Any:
    """Import the extension. It exists only if nvcc was found when mlfast was installed."""
    return importlib.import_module("mlfast._cuda")


def strided(tensor: Tensor) -> tuple[int, tuple[int, ...]]:
    """An input, as the extension takes it."""
    return tensor.data_ptr(), tensor.stride()


def current_stream(like: Tensor) -> int:
    """The handle of torch's current stream on this tensor's device."""
    return torch.cuda.current_stream(like.device).cuda_stream


def launch(kernel: str, like: Tensor, **arguments: Any) -> None:
    """Queue a kernel for the dtype of `like`, whose device must be the current one."""
    kernels = getattr(load(), str(like.dtype).removeprefix("torch."))
    getattr(kernels, kernel)(**arguments, stream=current_stream(like))
