"""The tests that take `device` run on a GPU, or in the process that `test_interpreter` starts."""

import contextlib

import pytest
import torch

from tests.backends import IS_INTERPRETED

pytest.importorskip("triton")


@contextlib.contextmanager
def _new_tensors_hold_nan():
    torch._C._set_deterministic_algorithms(True)  # the public switch imports the compiler
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


@pytest.fixture(params=["cpu" if IS_INTERPRETED else pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """With TF32 off. The interpreter also checks every access, and that outputs are written."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        if IS_INTERPRETED:
            from tests.gpu.triton.memory import checked_memory

            stack.enter_context(checked_memory())
            stack.enter_context(_new_tensors_hold_nan())
        yield request.param
