"""Whether a back end can be used on this machine, and if not, what is missing."""

import functools
import importlib.util
import os
import shutil

import torch

from mlfast.kernels.gpu import extension

BACKENDS = ("numba", "triton", "cuda", "reference")

#: GPU back ends that are simulated, and so also serve CPU tensors when they are asked for.
SIMULATED = {"triton"} if os.environ.get("TRITON_INTERPRET") == "1" else set()

_OLDEST_FOR_TRITON = (8, 0)  # the first with bfloat16 and TF32 products


def _missing_for_triton(device: int) -> str | None:
    if torch.cuda.get_device_capability(device) < _OLDEST_FOR_TRITON:
        return "it needs compute capability {}.{} or later".format(*_OLDEST_FOR_TRITON)
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler on PATH"
    return None


def _missing_for_cuda(device: int) -> str | None:
    try:
        with torch.cuda.device(device):
            problem = extension.load().load_error()
    except ModuleNotFoundError:
        return "its extension is not built"
    except ImportError as error:
        problem = str(error)
    return problem and f"its extension does not load: {problem}"


@functools.cache
def _missing(backend: str, device: int | None, is_simulated: bool) -> str | None:
    if backend == "triton" and importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if is_simulated:
        return None
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU"
    check = _missing_for_triton if backend == "triton" else _missing_for_cuda
    return check(torch.cuda.current_device() if device is None else device)


def why_unusable(backend: str, device: int | None = None) -> str | None:
    """What keeps a back end from running, on the GPU of this index or else the current one."""
    if backend in ("numba", "reference"):
        return None
    return _missing(backend, device, backend in SIMULATED)


# What `torch.compiler.assume_constant_result` does, without its slow import of the compiler.
why_unusable._dynamo_marked_constant = True  # type: ignore[attr-defined]
