"""Layers that run a band at a time give the same bits as whole ones."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mlfast import freeze
from mlfast.kernels.cpu import bands
from mlfast.ops.dispatch.plans import forget_plans
from tests.accuracy import assert_identical, assert_near
from tests.backends import launches, thread_count
from tests.guard_pages import guard_pages
from tests.nn.networks import with_trained_norms

C, WIDE = 20, 40


class Block(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.run, self.norm = forward, nn.BatchNorm2d(C)
        self.expand, self.project = nn.Conv2d(C, WIDE, 1), nn.Conv2d(WIDE, C, 1)
        self.filter = nn.Conv2d(WIDE, WIDE, 3, padding=1, groups=WIDE)
        self.odd = nn.Conv2d(WIDE, WIDE, (4, 2), (3, 2), (5, 0), (2, 1))

    def forward(self, x):
        return self.run(self, x)


def _gated(m, x):
    y = m.expand(x)
    return m.project(y * y.mean((2, 3), keepdim=True).sigmoid())


JOINED = {
    "inverted residual": lambda m, x: x + m.project(F.silu(m.filter(F.relu6(m.expand(x))))),
    "two windows": lambda m, x: m.odd(m.filter(m.expand(x)).relu()),
    "norm first": lambda m, x: m.expand(m.norm(x).relu()),
    "gate": _gated,
    "into a concatenation": lambda m, x: torch.cat([x, m.project(m.expand(x))], 1).relu(),
}
APART = {
    "returned": lambda m, x: (y := m.expand(x), m.project(y)),
    "own residual": lambda m, x: (y := m.expand(x)) + m.filter(y),
    "some channels": lambda m, x: m.expand(m.expand(x)[:, C:]),
}


@pytest.mark.parametrize("name", JOINED | APART)
def test_bands_change_no_bit(name):
    model = with_trained_norms(Block((JOINED | APART)[name])).eval()
    frozen, x = freeze(model), torch.randn(5, C, 23, 9).to(memory_format=torch.channels_last)
    with mock.patch.object(bands, "_BYTE_COST", 0):
        whole = frozen(x)
    assert_near(whole, model(x))
    for threads, nbytes in ((2, 1 << 13), (3, 1 << 15), (1, 1 << 17)):
        forget_plans()
        limits = mock.patch.multiple(bands, _BAND_BYTES=nbytes, _FEWEST_BYTES=0, _BYTE_COST=1000)
        with limits, thread_count(threads), launches() as names:
            assert_identical(frozen(x), whole)
            with guard_pages(at_end=True):
                assert_identical(frozen(x), whole)
        assert ("_run_piece" in names) == (name in JOINED)
