"""Runs the kernels' tests in Triton's interpreter, which is chosen once for a whole process."""

from pathlib import Path

import pytest

from tests.backends import run_python


@pytest.mark.parametrize("op", ["conv", "covariance", "gibbs", "trials"])
def test_in_the_interpreter(op):
    tests = Path(__file__).with_name(f"test_{op}.py")
    report = run_python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not gpu", tests, TRITON_INTERPRET=1
    )
    assert "skipped" not in report.splitlines()[-1]
