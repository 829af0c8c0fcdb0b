import pytest

from mlfast.kernels.cpu.target import VECTOR_BITS
from tests.backends import run_python

# The other tests run at this machine's width, so the default run adds the other common one.
OTHER_LANES = 8 if VECTOR_BITS == 512 else 16
LANES = [
    pytest.param(lanes, marks=[] if lanes == OTHER_LANES else [pytest.mark.slow])
    for lanes in (4, 8, 16)
]


@pytest.mark.parametrize("lanes", LANES)
def test_kernels_at_each_width_with_bounds_checks(lanes):
    settings = {"MLFAST_VECTOR_BITS": 32 * lanes, "NUMBA_BOUNDSCHECK": 1}
    assert f"{lanes} float32 lanes" in run_python(
        "-c", "from mlfast.cli.info import info; info()", **settings
    )
    assert " passed" in run_python(
        "-m",
        "pytest",
        "-m",
        "kernel",
        "-q",
        "-x",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        **settings,
    )
