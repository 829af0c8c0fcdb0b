import pytest
import torch
import torch.nn.functional as F

from mlfast import ops
from tests.accuracy import assert_near
from tests.backends import launches


@pytest.mark.parametrize("shapes", [((5,), (4, 5), (4,)), ((2, 3, 5), (4, 5))])
def test_matches_float64(shapes, backend):
    tensors = [torch.randn(shape) for shape in shapes]
    assert_near(ops.linear_relu(*tensors), F.linear(*(t.double() for t in tensors)).relu())


def test_cases_that_are_left_to_torch():
    with launches() as names:
        assert ops.linear_relu(torch.ones(2, 0, 5), torch.ones(4, 5)).shape == (2, 0, 4)
        assert ops.linear_relu(torch.ones(3, 5), torch.ones(5)).tolist() == [5, 5, 5]
        with torch.autocast("cpu"):
            out = ops.linear_relu(torch.ones(256, 256), torch.ones(256, 256))
    assert (out.dtype, out.unique().tolist(), names) == (torch.bfloat16, [256], [])


def test_registered_op():
    tensors = [torch.randn(shape).double().requires_grad_() for shape in ((3, 5), (4, 5), (4,))]
    torch.library.opcheck(torch.ops.mlfast.linear_relu, tuple(tensors))
    assert torch.autograd.gradcheck(ops.linear_relu, tensors, check_forward_ad=True)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"input must be \(\.\.\., 5\)"):
        ops.linear_relu(torch.zeros(3, 4), torch.zeros(2, 5))
    with pytest.raises(TypeError, match=r"weight must be torch\.float32"):
        ops.linear_relu(torch.zeros(3, 5), torch.zeros(2, 5).double())
