import math
import operator

import numpy as np
import pytest
import torch

from mlfast.kernels.cpu import functions
from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.simd import (
    broadcast,
    convert,
    from_bits,
    max_lane,
    maximum,
    minimum,
    sqrt,
    sum_lanes,
    to_bits,
    where,
)
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import vectors
from tests.accuracy import assert_identical

pytestmark = pytest.mark.kernel


def lanewise(function, width, *inputs):
    """Apply `function` to vectors of `width` lanes. It returns a tuple, one vector per output."""

    @jit
    def apply(task, inputs, outputs):
        results = function(vectors(inputs, width)[:, task])
        for index in range(len(results)):
            vectors(outputs, width)[index, task] = results[index]

    stacked = torch.stack(inputs)
    outputs = stacked.new_zeros(16, stacked.shape[1])
    launch(apply, stacked, outputs, tasks=stacked.shape[1] // width, cost=1)
    return outputs


@jit
def float_operations(pair):
    a, b = pair[0], pair[1]
    one = broadcast(1, a)
    return (
        a + b, a - 2, 3 * b, a / b, -a, abs(a), sqrt(abs(b)), maximum(a, b), minimum(a, b),
        where(a < b, one, 0), where((a >= b) | (a != b), one, 0),
        where(~(a == b) & (b > 0), one, 0),
    )  # fmt: skip


@pytest.mark.parametrize("width", [3, 4, 16, 64])
def test_floats_follow_ieee(width, dtype):
    special = torch.tensor([0, -1.5, 2, 1e-30, math.inf, -math.inf, math.nan, 7], dtype=dtype)
    a, b = torch.cartesian_prod(special, special).repeat(3, 1).T
    expected = [a + b, a - 2, 3 * b, a / b, -a, a.abs(), torch.from_numpy(np.sqrt(b.abs().numpy()))]
    expected += [
        a.where(a > b, b),
        a.where(a < b, b),
        a < b,
        (a >= b) | (a != b),
        (a != b) & (b > 0),
    ]
    assert_identical(lanewise(float_operations, width, a, b)[:12], torch.stack(expected))


@jit
def integer_operations(pair):
    a, b = pair[0], pair[1]
    halved = convert(convert(convert(a, np.float64) * 0.5, np.int64), a)
    return a + b, a - b, a * b, a & b, a | b, a ^ b, a << 3, a >> 2, maximum(a, b), halved


@pytest.mark.parametrize("kind", [torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integers_wrap_like_torch(kind):
    a, b = torch.randint(-30_000, 30_000, (2, 64)).to(kind)
    binary = operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor
    expected = [function(a, b) for function in binary]
    expected += [a << 3, a >> 2, a.maximum(b), a.div(2, rounding_mode="trunc")]
    assert_identical(lanewise(integer_operations, 8, a, b)[:10], torch.stack(expected))


@jit
def across_lanes(inputs):
    a = inputs[0]
    positive = where(from_bits(to_bits(a > 0)), a, 0)
    return broadcast(sum_lanes(a), a), broadcast(max_lane(a), a), broadcast(a[5], a), positive


def test_operations_across_lanes():
    a = torch.randint(-50, 50, (64,)).float()
    expected = torch.broadcast_tensors(a.sum(), a.max(), a[5], a.relu())
    assert_identical(lanewise(across_lanes, 64, a)[:4], torch.stack(expected))


@jit
def elementary(inputs):
    x = inputs[0]
    return functions.exp(x), functions.softplus(x), functions.sigmoid(x), functions.log(inputs[1])


def test_elementary_functions(dtype):
    x = torch.linspace(-80, 80, 16_000, dtype=dtype)
    positive, x[0] = x.exp(), math.nan
    expected = torch.stack(
        (x.double().exp(), x.double().exp().log1p(), x.double().sigmoid(), positive.double().log())
    )
    actual = lanewise(elementary, 16, x, positive)[:4].double()
    torch.testing.assert_close(
        actual, expected, rtol=5 * torch.finfo(dtype).eps, atol=0, equal_nan=True
    )
