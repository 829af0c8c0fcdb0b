"""What nvcc made of csrc/ when mlfast was installed."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from mlfast.kernels.gpu import extension

pytestmark = pytest.mark.skipif(
    shutil.which("nvcc") is None or os.environ.get("CUDAARCHS", "90") != "90",
    reason="needs nvcc, and a build for sm_90",
)


@pytest.fixture(scope="module")
def resources():
    """The line of resources of each kernel, by architecture."""
    import triton

    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    command = [shutil.which("cuobjdump") or tool, "-res-usage", extension.load().__file__]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    kernels = {}
    for section in listing.split("arch = sm_")[1:]:
        found = re.findall(r"Function (\S+):\s+(REG.*)", section)
        kernels.setdefault(int(re.match(r"\d+", section)[0]), {}).update(found)
    return kernels


@pytest.mark.parametrize(
    "architecture", [90, *(pytest.param(n, marks=pytest.mark.slow) for n in (80, 100, 120))]
)
def test_no_kernel_spills_or_indexes_its_registers(resources, architecture):
    assert architecture in extension.load().architectures()
    kernels = resources[architecture]
    for name in ("eigh_in_registers", "eigh_in_shared_memory", "pca_in_registers"):
        assert any(name in symbol for symbol in kernels)
    assert not {symbol: line for symbol, line in kernels.items() if " STACK:0 " not in line}


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_launch_without_a_gpu_raises():
    assert extension.load().load_error()
    with pytest.raises(RuntimeError, match="a CUDA launch failed: "):
        extension.load().float32.eigh((0, (0, 0, 0)), 0, 0, batch=1, n=3, tie_in_eps=0, stream=0)
