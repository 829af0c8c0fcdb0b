"""Whether a back end can serve a device on this machine, and if not, what is missing."""

import functools
import importlib.util
import os
import shutil
import sysconfig
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from mlfast.kernels.forking import torch_cpu
from mlfast.kernels.gpu import extension
from mlfast.ops.dispatch.internals import constant_when_compiled

_OLDEST_FOR_TRITON = (8, 0)  # the first with bfloat16 and TF32 products


def _why_kernels_do_not_load() -> str | None:
    if torch_cpu is None:
        return "its kernels need torch's libtorch_cpu, as on Linux and macOS"
    try:
        importlib.import_module("llvmlite.binding").check_jit_execution()
        importlib.import_module("mlfast.kernels.cpu.program")
    except (ImportError, OSError, AttributeError) as error:  # the last, for a missing symbol
        return f"its kernels do not load: {error}"
    return None


@functools.cache
def _missing_for_numba(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"a tensor is on {device}"
    if missing := _why_kernels_do_not_load():
        message = f"mlfast runs at torch's speed, without CPU kernels: {missing}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return missing


def _missing_gpu(device: torch.device) -> str | None:
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU"
    return None if device.type == "cuda" else f"a tensor is on {device}"


@functools.cache
def _missing_for_triton(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if os.environ.get("TRITON_INTERPRET") == "1":  # its interpreter takes tensors from anywhere
        return None
    if missing := _missing_gpu(device):
        return missing
    if torch.cuda.get_device_capability(device) < _OLDEST_FOR_TRITON:
        return "it needs compute capability {}.{} or later".format(*_OLDEST_FOR_TRITON)
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler on PATH"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's headers, as in the package python3-dev"
    return None


@functools.cache
def _missing_for_cuda(device: torch.device) -> str | None:
    if missing := _missing_gpu(device):
        return missing
    try:
        with torch.cuda.device(device):
            problem = extension.load().load_error()
    except ModuleNotFoundError:
        return "its extension is not built"
    except ImportError as error:
        problem = str(error)
    return problem and f"its extension does not load: {problem}"


#: For each back end, what keeps it from serving a device.
BACKENDS: dict[str, Callable[[torch.device], str | None]] = {
    "numba": _missing_for_numba,
    "triton": _missing_for_triton,
    "cuda": _missing_for_cuda,
    "reference": lambda _: None,
}
GPU_BACKENDS = ("triton", "cuda")


@constant_when_compiled
def why_unusable(backend: str, device: torch.device | None = None) -> str | None:
    """What keeps a back end from running on this device, or else on its usual one."""
    return BACKENDS[backend](device or torch.device("cuda" if backend in GPU_BACKENDS else "cpu"))
