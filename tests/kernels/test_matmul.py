import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import clear, copy
from mlfast.kernels.cpu.gemm.packing import pack_panels
from mlfast.kernels.cpu.gemm.tiles import multiply, panel_width, panels, tileable
from mlfast.kernels.cpu.threads import launch
from tests.accuracy import assert_identical

pytestmark = pytest.mark.kernel
sizes = st.integers(1, 50)
dtypes = st.sampled_from([torch.float32, torch.float64])


def whole_numbers(rows, columns, dtype, transposed=False):
    """Their products and sums are exact, in any order."""
    matrix = torch.randint(-9, 10, (columns, rows) if transposed else (rows, columns)).to(dtype)
    return matrix.T if transposed else matrix


@jit
def multiply_panel(panel, left, right, out, accumulate):
    multiply(left, panels(right)[panel, 0, :, 0], panels(out)[:, panel], accumulate)


@given(sizes, sizes, sizes, dtypes, st.booleans(), st.booleans())
def test_product(rows, depth, columns, dtype, transposed, accumulate):
    left = whole_numbers(tileable(rows), depth, dtype, transposed)
    right = whole_numbers(depth, columns, dtype)
    packed = pack_panels(right[None], panel_width(dtype))
    out = torch.ones(len(left), len(packed) * panel_width(dtype), dtype=dtype)
    launch(multiply_panel, left, packed, out, accumulate, tasks=len(packed), cost=1)
    assert_identical(out[:, :columns], left @ right + accumulate)
    assert (out[:, columns:] == accumulate).all()


@jit
def copy_and_clear(_, source, target):
    copy(source, target)
    clear(source)


@given(sizes, sizes, dtypes, st.booleans(), st.booleans())
def test_copy_and_clear_touch_only_their_matrix(rows, columns, dtype, flip_source, flip_target):
    source, target = (
        whole_numbers(rows + 2, columns + 2, dtype, flip) for flip in (flip_source, flip_target)
    )
    expected_source, expected_target = source.clone(), target.clone()
    expected_target[1:-1, 1:-1], expected_source[1:-1, 1:-1] = source[1:-1, 1:-1], 0
    launch(copy_and_clear, source[1:-1, 1:-1], target[1:, 1:], tasks=1, cost=1)
    assert_identical((source, target), (expected_source, expected_target))
