from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import mlfast
from mlfast import ops
from mlfast.ops.backends import runs_kernel
from tests.backends import launches, run_python


def solves_with_kernel():
    with launches() as names:
        ops.eigh(torch.randn(1000, 3, 3))
    return bool(names)


def test_choice_nests_and_is_restored_after_an_error():
    with mlfast.use_backend("reference"):
        with pytest.raises(ZeroDivisionError), mlfast.use_backend("numba"):
            _ = solves_with_kernel() / 0
        assert not solves_with_kernel()
    assert solves_with_kernel()


def test_choice_belongs_to_one_thread():
    with mlfast.use_backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(solves_with_kernel).result()


def test_backward_keeps_the_choice_of_forward():
    weight = torch.randn(8, 8, 3, 3, requires_grad=True)
    with mlfast.use_backend("numba"):
        out = ops.conv2d_relu(torch.randn(1, 8, 6, 6), weight)
    with mlfast.use_backend("reference"), launches() as names:
        out.sum().backward()
    assert "_winograd_share" in names


def test_a_rule_that_may_time_the_kernel_is_asked_only_if_that_can_run():
    x, loses = torch.ones(2), mock.Mock(return_value=False)
    assert not runs_kernel("op", x.half(), wins=loses)
    with mlfast.use_backend("numba"):
        assert runs_kernel("op", x, wins=loses)
    loses.assert_not_called()
    assert not runs_kernel("op", x, wins=loses)
    assert runs_kernel("op", x, wins=lambda: True)


def test_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="one of 'numba'"), mlfast.use_backend("fast"):
        pass


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_unusable_backend_is_refused(name):
    with pytest.raises(RuntimeError, match="not usable"), mlfast.use_backend(name):
        pass


def test_interpreter_serves_cpu_tensors_forward_and_backward():
    pytest.importorskip("triton")
    program = """
import torch, mlfast
from mlfast.ops.backends import runs_kernel
from mlfast.ops.registry import kernel_op

double = kernel_op(
    "_double", "(Tensor x) -> Tensor", fake=torch.empty_like,
    cpu=lambda x: print("cpu") or 2 * x, gpu=lambda x: print("gpu") or 2 * x,
    setup_context=lambda ctx, inputs, output: None, backward=lambda ctx, gradient: double(gradient),
)
x = torch.ones((), requires_grad=True)
plain = double(x)
with mlfast.use_backend("triton"):
    assert runs_kernel("double", x, wins=False, gpu="triton")
    interpreted = double(x)
    plain.backward()
    try:
        mlfast.ops.eigh(torch.eye(2))
    except RuntimeError:
        print("refused")
interpreted.backward()
"""
    printed = run_python("-c", program, TRITON_INTERPRET=1).split()
    assert printed == ["cpu", "gpu", "cpu", "refused", "gpu"]


def test_forced_backend_raises_if_it_cannot_serve():
    with mlfast.use_backend("numba"):
        with pytest.raises(RuntimeError, match="groups"):
            ops.conv2d_relu(torch.randn(1, 4, 5, 5), torch.randn(4, 2, 3, 3), groups=2)
        with pytest.raises(RuntimeError, match="function transform"):
            torch.vmap(ops.covariance)(torch.randn(2, 5, 3))
