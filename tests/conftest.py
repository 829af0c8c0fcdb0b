import os
from pathlib import Path

import hypothesis
import pytest
import torch

from tests.backends import on_backend
from tests.gpu.marker import pytest_runtest_makereport, pytest_runtest_setup  # noqa: F401

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("quick")

# Seconds. The hub's HTTP client overflows on the endless wait that some machines ask for.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"

if "PYTEST_XDIST_WORKER" in os.environ:
    # Pool threads spin while they wait, which starves the other workers.
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=[pytest.param("numba", marks=pytest.mark.kernel), "reference"])
def backend(request):
    """Runs the test on each back end, and fails it if another one did the work."""
    with on_backend(request.param):
        yield request.param


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(scope="session")
def real_data():
    if "MLFAST_DATA" not in os.environ:
        pytest.skip("set MLFAST_DATA to the folder that holds the real data sets")
    return Path(os.environ["MLFAST_DATA"])
