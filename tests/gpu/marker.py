"""The hooks behind `pytest.mark.gpu`."""

import os

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("torch finds no GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    is_required = os.environ.get("MLFAST_REQUIRE_GPU") == "1" and item.get_closest_marker("gpu")
    if is_required and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"MLFAST_REQUIRE_GPU=1 allows no skip. {report.longrepr[2]}"
    return report
