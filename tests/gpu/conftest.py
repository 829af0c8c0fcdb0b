import contextlib

import pytest
import torch

from mlfast.ops.dispatch import trials
from tests.gpu.cuda import host


@pytest.fixture(scope="session")
def host_extension(tmp_path_factory):
    return host.build_extension(host.shared_folder(tmp_path_factory))


@pytest.fixture
def nothing_tried(monkeypatch):
    monkeypatch.setattr(trials, "_passed", set())
    monkeypatch.setattr(trials, "_failed", set())


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """Where the GPU kernels run, with TF32 off: simulated on the CPU, or on a GPU."""
    op = request.node.callspec.params.get("op")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        if request.param == "cuda":
            # With several GPUs this is not the current one, which tests the device guard.
            yield torch.device("cuda", torch.cuda.device_count() - 1)
            return
        if op is None or op.gpu == "cuda":
            stack.enter_context(host.serving_cpu_tensors(request.getfixturevalue("host_extension")))
        yield torch.device("cpu")
