from tests.gpu.marker import pytest_runtest_makereport, pytest_runtest_setup  # noqa: F401
