"""The Triton kernels pass their trials, and a fault in any of them is found."""

from unittest import mock

import pytest
import torch
import triton

from mlfast.ops.dispatch.trials import why_untrusted
from tests.backends import launches

pytestmark = pytest.mark.usefixtures("nothing_tried")

KERNELS = {
    "conv2d": ["convolve_tile", "route_gradient", "gradient_share", "add_shares"],
    "covariance": ["segment_moments"],
    "gibbs": ["split_tile", "run_chains"],
}


@pytest.mark.parametrize(
    ("op", "dtype"),
    [*((op, torch.float32) for op in KERNELS), ("conv2d", torch.half), ("conv1d", torch.bfloat16)],
    ids=str,
)
def test_trial_runs_every_kernel_and_passes(op, dtype, device):
    with launches("triton") as kernels, torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert why_untrusted(op, "triton", torch.device(device), dtype) is None
    assert set(kernels) == set(KERNELS[op.replace("1d", "2d")])


@pytest.mark.parametrize(("op", "kernel"), [(op, k) for op in KERNELS for k in KERNELS[op]])
def test_trial_notices_a_kernel_that_does_nothing(op, kernel, device):
    launcher = triton.KernelInterface.__getitem__

    def all_but_one(function, grid):
        return mock.Mock() if function.fn.__name__ == kernel else launcher(function, grid)

    with (
        mock.patch.object(triton.KernelInterface, "__getitem__", all_but_one),
        pytest.warns(RuntimeWarning, match="a result is off"),
    ):
        assert "failed" in why_untrusted(op, "triton", torch.device(device), torch.float32)
