from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mlfast
from mlfast import ops
from tests.backends import launches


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


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [("fast", ValueError, "one of 'numba'"), ("triton", RuntimeError, "not usable")],
)
def test_unusable_backend_is_refused(name, error, message):
    with pytest.raises(error, match=message), mlfast.use_backend(name):
        pass


def test_forced_backend_raises_if_it_cannot_serve():
    with mlfast.use_backend("numba"):
        with pytest.raises(RuntimeError, match="groups"):
            ops.conv2d_relu(torch.randn(1, 4, 5, 5), torch.randn(4, 2, 3, 3), groups=2)
        with pytest.raises(RuntimeError, match="function transform"):
            torch.vmap(ops.covariance)(torch.randn(2, 5, 3))
