import pytest
import torch

from mlfast.ops.product import product
from tests.accuracy import assert_identical, assert_near
from tests.backends import launches, on_backend, thread_count
from tests.guard_pages import guard_pages


def operands(rows, depth, columns, dtype):
    shapes = (rows, depth), (depth, columns), (depth,)
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 1300, 5), (590, 131, 290)])
def test_shifted_product(shape, dtype, backend):
    left, right, origin = operands(*shape, dtype)
    left, origin = left + 1000, origin + 1000  # shifting the result would lose three digits
    with guard_pages(True):
        actual = product(left, right, origin)
    assert_near(actual, (left.double() - origin.double()) @ right.double())


@pytest.mark.parametrize("transposed", [False, True])
def test_derivatives(transposed, backend):
    left, right, origin = operands(3, 4, 2, torch.float64)
    right = right.T.contiguous().T if transposed else right
    inputs = [tensor.requires_grad_() for tensor in (left, right, origin)]
    assert torch.autograd.gradcheck(product, inputs)
    assert torch.autograd.gradgradcheck(product, inputs)


def test_any_number_of_threads():
    inputs = operands(200, 500, 100, torch.float32)
    with on_backend("numba"):
        with thread_count(1):
            alone = product(*inputs)
        with thread_count(64):
            assert_identical(product(*inputs), alone)


def test_kernel_is_chosen_to_project_a_tall_table():
    with launches() as names:
        product(*operands(20_000, 50, 3, torch.float32))
    assert names == ["_multiply_block"]
