"""A kernel's trial is right whatever its caller is doing, and leaves no trace."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from mlfast.kernels.gpu import extension
from mlfast.ops.dispatch.plans import planned
from mlfast.ops.dispatch.trials import why_untrusted
from tests.backends import launches
from tests.ops.calls import KernelCalls

pytestmark = pytest.mark.usefixtures("nothing_tried")


@pytest.fixture
def doubt(kernel_device):
    return lambda op="eigh", dtype=torch.float32: why_untrusted(op, "cuda", kernel_device, dtype)


@pytest.mark.parametrize("name", ["eigh", "pca"])
def test_kernel_is_tried_once_and_draws_none_of_the_users_numbers(doubt, name, dtype):
    state = torch.get_rng_state()
    with launches("cuda") as first:
        assert doubt(name, dtype) is None
    with launches("cuda") as second:
        assert doubt(name, dtype) is None
    assert (set(first), second) == ({name}, [])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        FakeTensorMode,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
    ],
)
def test_callers_modes_do_not_reach_the_trial(doubt, mode):
    with mode(), KernelCalls() as watcher:
        assert doubt() is None
    assert not watcher.calls


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: lambda x: checkpoint(f, x, use_reentrant=False),
        lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"),
        lambda f: planned(lambda x: f(x) is not None and f),
    ],
    ids=["checkpoint", "compile", "planner"],
)
def test_trial_within(wrap, kernel_device):
    def function(x):
        return x.exp() * (why_untrusted("eigh", "cuda", kernel_device, x.dtype) is None)

    x = torch.zeros((), requires_grad=True)
    with launches("cuda") as names:
        wrap(function)(x).backward()
    assert names
    assert x.grad == 1


@pytest.mark.parametrize("name", ["eigh", "pca"])
def test_result_that_is_a_little_off_fails_with_one_warning(doubt, name):
    def stretched(tensor):
        kept.append(tensor * 1.01)
        return strided(kept[-1])

    kept, strided = [], extension.strided
    with (
        mock.patch("mlfast.kernels.gpu.eigh.strided", stretched),
        pytest.warns(RuntimeWarning, match="a result is off") as warnings,
        ThreadPoolExecutor(2) as pool,
    ):
        doubts = list(pool.map(doubt, [name] * 3, [torch.float32, torch.float32, torch.float64]))
    assert all(doubts)
    assert len(warnings) == 1


def test_error_fails_the_kernel_unless_memory_ran_out(doubt):
    errors = [torch.OutOfMemoryError, RuntimeError("no image for this device")]
    with mock.patch.object(extension, "launch", side_effect=errors):
        with pytest.raises(torch.OutOfMemoryError):
            doubt()
        with pytest.warns(RuntimeWarning, match="no image for this device"):
            assert doubt()
