import pytest

from mlfast.kernels.cpu.target import VECTOR_BITS
from tests.backends import run_python

# The other tests run at this machine's width. The default run adds the foundation at the other
# common one, because all kernels take many minutes to compile again.
RUNS = [
    (8 if VECTOR_BITS == 512 else 16, "tests/kernels"),
    *(pytest.param(lanes, "tests", marks=pytest.mark.slow) for lanes in (4, 8, 16)),
]


@pytest.mark.parametrize(("lanes", "folder"), RUNS)
def test_kernels_at_each_width_with_bounds_checks(lanes, folder):
    settings = {"MLFAST_VECTOR_BITS": 32 * lanes, "NUMBA_BOUNDSCHECK": 1}
    assert f"{lanes} float32 lanes" in run_python(
        "-c", "from mlfast.cli.info import info; info()", **settings
    )
    assert " passed" in run_python(
        "-m",
        "pytest",
        folder,
        "-m",
        "kernel",
        "-q",
        "-x",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        **settings,
    )
