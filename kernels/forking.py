"""Makes it safe to fork. A child has only the forking thread, but every lock and pool as it was."""

import ctypes
import os
import threading
from pathlib import Path
from typing import Any

import torch

_RELEASE_THREADS = 1  # omp_pause_soft, which keeps the thread count

_FOLDER = Path(torch.__file__).with_name("lib")
_PATHS = [*_FOLDER.glob("libtorch_cpu.so"), *_FOLDER.glob("libtorch_cpu.dylib")]

#: torch's own library on Linux or macOS, through which its OpenMP runtime is found too.
torch_cpu: Any = ctypes.CDLL(str(_PATHS[0])) if _PATHS else None

#: Held while planning or compiling, which takes Python's, Numba's and LLVM's locks.
preparing = threading.RLock()


def _before_fork() -> None:
    preparing.acquire()
    # GNU OpenMP's child would wait for ever on the threads of its parent's pool.
    if hasattr(torch_cpu, "omp_pause_resource_all"):
        torch_cpu.omp_pause_resource_all(_RELEASE_THREADS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=preparing.release, after_in_child=preparing.release
    )
