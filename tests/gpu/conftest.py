import pytest
import torch

from tests.gpu.cuda import host


@pytest.fixture(scope="session")
def host_extension(tmp_path_factory):
    return host.build_extension(host.shared_folder(tmp_path_factory))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request):
    """Where the GPU kernels run: simulated on the CPU, or on a GPU with TF32 off."""
    if request.param == "cpu":
        with host.serving_cpu_tensors(request.getfixturevalue("host_extension")):
            yield torch.device("cpu")
    else:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            # With several GPUs this is not the current one, which tests the device guard.
            yield torch.device("cuda", torch.cuda.device_count() - 1)
