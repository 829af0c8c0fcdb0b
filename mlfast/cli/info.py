"""`mlfast info`."""

import importlib.metadata
import platform

import torch

import mlfast
from mlfast.kernels.gpu import extension
from mlfast.ops.dispatch.availability import BACKENDS, why_unusable

_PACKAGES = ("torch", "numba", "numpy", "scikit-learn", "triton", "torchvision", "matplotlib")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _cuda_extension() -> str:
    try:
        built = extension.load()
    except ModuleNotFoundError:
        return "not built: reinstall with nvcc 12 or later on PATH"
    except ImportError as error:
        return f"does not load: {error}"
    targets = ", ".join(f"sm_{number}" for number in built.architectures())
    return "built with CUDA {}.{} for {}".format(*built.toolkit_version(), targets)


def _usability(backend: str) -> str:
    if missing := why_unusable(backend):
        return f"not usable: {missing}"
    return "usable"


def _processor() -> dict[str, object]:
    if why_unusable("numba"):
        return {"CPU": platform.machine()}
    from mlfast.kernels.cpu import target
    from mlfast.kernels.cpu.compiler.cache import cache_folder

    return {
        "CPU": f"{platform.machine()} {target.CPU_NAME}",
        "vector width": f"{target.VECTOR_BITS} bits, {target.VECTOR_BITS // 32} float32 lanes",
        "kernel cache": cache_folder(),
    }


def info() -> None:
    """Print versions, the hardware, and which back ends are usable."""
    facts = {
        "mlfast": mlfast.__version__,
        "Python": platform.python_version(),
        **{package: _version(package) for package in _PACKAGES},
        **_processor(),
        "threads": torch.get_num_threads(),
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        "CUDA extension": _cuda_extension(),
        **{f"{name} back end": _usability(name) for name in BACKENDS},
    }
    for name, value in facts.items():
        print(f"{name:<20}{value}")
