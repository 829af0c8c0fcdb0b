import pytest
import torch
import torch.nn.functional as F

from mlfast import ops
from tests.accuracy import assert_identical


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("shapes", [((5,), (4, 5), (4,)), ((2, 0, 5), (4, 5)), ((3, 5), (5,))])
def test_matches_torch(shapes, autocast):
    tensors = [torch.randn(shape) for shape in shapes]
    with torch.autocast("cpu", enabled=autocast):
        assert_identical(ops.linear_relu(*tensors), F.linear(*tensors).relu())


def test_registered_op():
    tensors = [torch.randn(shape).double().requires_grad_() for shape in ((3, 5), (4, 5), (4,))]
    torch.library.opcheck(torch.ops.mlfast.linear_relu, tuple(tensors))
    assert torch.autograd.gradcheck(ops.linear_relu, tensors, check_forward_ad=True)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"input must be \(\.\.\., 5\)"):
        ops.linear_relu(torch.zeros(3, 4), torch.zeros(2, 5))
    with pytest.raises(TypeError, match=r"weight must be torch\.float32"):
        ops.linear_relu(torch.zeros(3, 5), torch.zeros(2, 5).double())
