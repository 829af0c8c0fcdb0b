import pytest

from tests.backends import run_python


@pytest.mark.parametrize("lanes", [4, 8, 16])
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
