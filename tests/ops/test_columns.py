import gc
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlfast.ops.columns import order
from mlfast.ops.columns.mapping import InfiniteValueError, affine, repair
from mlfast.ops.columns.order import modes, quantiles
from mlfast.ops.columns.summary import extremes, summarise, summarise_pixels
from tests.accuracy import assert_identical, assert_near
from tests.backends import launches, on_backend, thread_count

pytestmark = pytest.mark.filterwarnings("ignore:All-NaN", "ignore:Mean of", "ignore:Degrees of")

SHAPES = [(1, 1), (3, 2), (64, 1), (2, 150), (513, 7), (1100, 67), (70_000, 3)]
FRACTIONS = [0, 0.25, 0.5, 0.75, 1]


def test_lazily_negated_table():
    x = torch.randn(5000, 8, dtype=torch.complex64).conj().imag
    with on_backend("numba"):
        assert_identical(summarise(x), summarise(x.resolve_neg()))


def layouts(x):
    return x, x.T.contiguous().T, x.repeat_interleave(2, 1)[:, ::2], x.T.repeat(1, 2).T[: len(x)]


def tables(dtype):
    """Far from 0, with gaps, an empty column and one that is empty for a whole tile."""
    for shape in SHAPES:
        x = torch.randn(shape, dtype=dtype) * torch.arange(1, shape[1] + 1) + 1000
        x[1:][torch.rand(shape)[1:] < 0.1] = torch.nan
        x[:, 2:3] = x[:600, 3:4] = torch.nan
        yield from layouts(x)


def exact_quantiles(x):
    return torch.from_numpy(np.nanquantile(x.double().numpy(), FRACTIONS, axis=0))


def our_quantiles(x):
    return quantiles(x, FRACTIONS, (~x.isnan()).sum(0).double())


def test_summary(backend, dtype):
    for x in tables(dtype):
        summary, exact = summarise(x), x.double().numpy()
        assert summary.count.tolist() == (~np.isnan(exact)).sum(0).tolist()
        assert_near(summary.mean, torch.from_numpy(np.nanmean(exact, 0)))
        assert_near(summary.variance, torch.from_numpy(np.nanvar(exact, 0)))
        assert_identical(summary.minimum, x.nan_to_num(np.inf).amin(0).double())
        assert_identical(summary.maximum, x.nan_to_num(-np.inf).amax(0).double())


@pytest.mark.kernel
@pytest.mark.parametrize("shape", [(512, 1), (513, 7), (1100, 67), (70_001, 3)], ids=str)
def test_extremes(dtype, shape):
    x = torch.randn(shape, dtype=dtype)
    x[torch.rand(shape) < 0.1], x[0], x[-1], x[:, 2:3] = torch.nan, -9, 9, torch.nan
    with on_backend("numba") as names:
        for same in layouts(x):
            assert_identical(extremes(same), summarise(x)[-2:])
    assert names[:6] == ["_extremes_of_segment", "_summarise_segment", "_pool_segments"] * 2


@pytest.mark.parametrize("shape", [(3, 2), (1100, 67)], ids=str)
def test_wide_integers_are_read_as_float64(shape, backend):
    x = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)
    for same in layouts(x):
        assert_identical(summarise(same), summarise(same.double()))
        assert_identical(extremes(same), summarise(x.double())[-2:])
        assert_identical(affine(same, 7, 0.5), (x.double() - 7) / 2)


@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (700, 3, 17, 19), (2, 1, 600, 601)], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pixels(shape, layout, backend):
    images = torch.randint(3, 250, shape, dtype=torch.uint8).clone(memory_format=layout)
    images[0, -1] = 255
    table = images.movedim(1, 3).flatten(0, 2).double()
    expected = table.mean(0), table.var(0, correction=0), *table.aminmax(dim=0)
    torch.testing.assert_close(summarise_pixels(images)[1:], expected)


@pytest.mark.kernel
def test_a_result_too_large_for_the_cache():
    x = torch.rand(3, 3_000_001)
    for table in (x.T, x.view(-1, 3)):
        with on_backend("numba"):
            assert torch.equal(affine(table, 0, [1, 2, 4]), table * torch.tensor([1, 2, 4]))


def test_summary_keeps_its_digits(backend):
    noise = torch.randn(300_000, dtype=torch.float64)
    x = torch.stack([1 + 1e-12 * noise, 0 * noise + 14.62, noise.sort().values + 1e6, noise], 1)
    x[0, 3] = 1e9
    summary = summarise(x)
    expected = torch.stack([(x[:, 0] - 1).var(correction=0), *x[:, 2:].var(0, correction=0)])
    torch.testing.assert_close(summary.variance[[0, 2, 3]], expected, rtol=1e-6, atol=0)
    assert (summary.mean[1], summary.variance[1]) == (14.62, 0)
    assert summary.is_constant().tolist() == [False, True, False, False]


def test_summary_does_not_depend_on_threads_or_layout():
    x = torch.randn(40_000, 70)
    with launches() as names, thread_count(1):
        expected = summarise(x)
    assert names == ["_summarise_segment", "_pool_segments"]
    with thread_count(3):
        for same in layouts(x):
            assert_identical(summarise(same), expected)


def test_quantiles(backend, dtype):
    for x in tables(dtype):
        assert_near(our_quantiles(x), exact_quantiles(x))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_quantiles_of_wide_integers(backend, dtype):
    x = torch.randint(2**30, 2**30 + 5000, (20_001, 3), dtype=dtype)
    for same in layouts(x):
        assert_identical(our_quantiles(same), exact_quantiles(x.double()))


@pytest.mark.kernel
def test_quantiles_of_ordered_and_repeated_values_need_no_full_sort():
    ramp = torch.arange(100_000.0)
    x = torch.stack([ramp, -ramp, ramp % 2, 0 * ramp, ramp // 25_000, ramp % 512], 1)
    spy = mock.patch.object(order, "_select_by_sorting", wraps=order._select_by_sorting)
    with on_backend("numba"), thread_count(2), spy as sort:
        assert_identical(our_quantiles(x), exact_quantiles(x))
    sort.assert_not_called()


@pytest.mark.kernel
@pytest.mark.parametrize("ends", [(5, 6), (-6, -5), (-9, 9)], ids=["above", "below", "overfull"])
def test_quantiles_are_exact_when_the_sample_misleads(ends):
    x = torch.randn(20_000, 2)
    brackets = torch.tensor(ends).float().expand(2, len(FRACTIONS), 2)
    with on_backend("numba"), mock.patch.object(order, "_brackets", return_value=brackets):
        assert_near(our_quantiles(x), exact_quantiles(x))


VALUES = st.floats(width=32, allow_infinity=False) | st.sampled_from([0, 1, np.nan])


@given(st.lists(VALUES, min_size=1, max_size=30), st.integers(1, 100))
def test_any_column_gives_numpys_statistics(values, copies):
    x = torch.tensor(values * copies, dtype=torch.float32)[:, None]
    with on_backend("numba"):
        summary, found = summarise(x), our_quantiles(x)
    exact, size = x.double().numpy(), float(x.nan_to_num().abs().max())
    np.testing.assert_allclose(found, exact_quantiles(x), atol=1e-13 * size)
    np.testing.assert_allclose(summary.mean, np.nanmean(exact, 0), atol=1e-13 * size)
    np.testing.assert_allclose(summary.variance.sqrt(), np.nanstd(exact, 0), atol=1e-13 * size)


def test_modes_take_the_smallest_of_a_tie_and_never_a_gap():
    nan = np.nan
    x = torch.tensor([[3, 3, 1, 1, 2], [nan, nan, nan, 7, 5], [nan] * 5, [1, 2, 2, 9, 0]]).T
    assert_identical(modes(x), torch.tensor([1, 5, nan, 2], dtype=torch.float64))


def test_maps(backend, dtype):
    for x in tables(dtype):
        a, b, c = 1000 + torch.rand(3, x.shape[1], dtype=torch.float64)
        assert_near(affine(x, a.numpy(), b.numpy(), c.numpy()), (x - a) * b + c)
        expected = torch.where(x.isnan(), c, x.double().clamp(a - 2, b)).to(dtype)
        assert_identical(repair(x, a.numpy() - 2, b.numpy(), c.numpy()), expected)


@pytest.mark.parametrize("threads", [1, 7])
def test_maps_keep_the_layout_of_images(backend, threads):
    centres = np.array([1.0, 2.0, 3.0])
    for shape in [(2, 3, 1, 2), (5, 3, 9, 7), (1, 3, 200, 300)]:
        planar = torch.randint(256, shape, dtype=torch.uint8)
        for images in (planar, planar.contiguous(memory_format=torch.channels_last), planar.mT):
            with thread_count(threads):
                out = affine(images, centres, 0.5)
            assert_identical(out, (images - torch.tensor([1.0, 2, 3])[:, None, None]) / 2)
            assert out.stride() == images.stride() or out.is_contiguous()


@pytest.mark.parametrize("row", [0, 50, 100])
def test_maps_refuse_inf(backend, row):
    x = torch.zeros(101, 3)
    x[row, 2], x[99] = -torch.inf, torch.nan
    for same in layouts(x):
        with pytest.raises(InfiniteValueError):
            repair(same, -1, 1)


def test_a_large_results_memory_is_reused_only_once_all_views_are_gone():
    gc.collect()  # or an earlier test's result could become the spare block
    x = torch.ones(1 << 21, 4)
    first = affine(x, 0, 2)
    address, view = first.data_ptr(), first.numpy()[-5:]
    del first
    second = affine(x, 0, 3)
    assert second.data_ptr() != address
    assert (view == 2).all()
    del view
    other = torch.empty_like(x)  # would get the block from the C library
    third = affine(x, 0, 4)
    assert third.data_ptr() == address != other.data_ptr()
    assert (second.unique().tolist(), third.unique().tolist()) == ([3], [4])
