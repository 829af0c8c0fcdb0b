"""Builds csrc/ for the host, against the shim that stands in for CUDA."""

import contextlib
import importlib.util
import os
import subprocess
import sysconfig
from unittest import mock

from filelock import FileLock

from mlfast.kernels.gpu import extension
from tests.backends import ROOT, pretending

_SOURCES, _SHIM = ROOT / "csrc", ROOT / "tests/gpu/cuda/shim"
_FUSED_MULTIPLY_ADDS = [
    "-march=native",
    "-ffp-contract=fast",
    "-fexpensive-optimizations",
]  # as nvcc
SANITIZERS = {
    # The address sanitizer alone cannot see an index run from one member of a struct into the next.
    "address": ["-fsanitize=address,undefined,bounds-strict", "-fno-sanitize-recover=all"],
    "thread": ["-fsanitize=thread"],
}


def _compile(*arguments):
    common = ["-std=c++17", "-O1", "-g1", "-fPIC", "-Wall", "-Wno-unknown-pragmas"]
    subprocess.run(["g++", *common, f"-I{_SHIM}", f"-I{_SOURCES}", *arguments], check=True)


def _build(target, main, flags):
    """Link the kernels with `main`, unless another test process already has."""
    with FileLock(f"{target}.lock"):
        if not target.exists():
            warp = target.with_suffix(".o")
            _compile("-c", _SHIM / "warp.cpp", "-o", warp)
            _compile(*flags, warp, "-xc++", main, *_SOURCES.glob("*.cu"), "-o", target)
    return target


def shared_folder(tmp_path_factory):
    """A temporary folder that all processes of this test run see."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


def build_driver(folder, sanitizer):
    return _build(folder / f"driver_{sanitizer}", _SHIM / "driver.cpp", SANITIZERS[sanitizer])


def build_extension(folder):
    import pybind11

    headers = [
        f"-isystem{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))
    ]
    flags = ["-shared", "-fvisibility=hidden", *headers, *_FUSED_MULTIPLY_ADDS]
    path = _build(folder / "_cuda.so", _SOURCES / "bindings.cpp", flags)
    spec = importlib.util.spec_from_file_location("host._cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def serving_cpu_tensors(module):
    """Let `use_backend("cuda")` send CPU tensors through the launchers to this build."""
    on_the_host = mock.patch.multiple(extension, load=lambda: module, current_stream=lambda like: 0)
    with on_the_host, pretending("cuda"):
        yield
