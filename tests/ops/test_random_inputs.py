"""Every op against its float64 reference, on random shapes, strides and special values."""

import copy
import math
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mlfast
from mlfast.models import MLP, RBM
from mlfast.ops.neighbors import METRICS
from tests.accuracy import assert_near
from tests.backends import ROOT, on_backend
from tests.guard_pages import guard_pages
from tests.ops import samples
from tests.ops.calls import RELAYOUTS, doubled, each, gradients, leaves, run
from tests.training.helpers import quiet

SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-42]


def sizes(most, least=1):
    return st.integers(least, most)


@st.composite
def convolutions(draw, axes, is_fused=False, is_transposed=False):
    kernel = draw(st.sampled_from([(3, 3), (3, 3), (5, 5), (1, 1), (2, 7)]))[-axes:]
    groups, dilation = draw(st.sampled_from([1, 1, 1, 3, 20])), draw(st.sampled_from([1, 1, 1, 2]))
    size = [draw(sizes(35, 2 * side + 4)) for side in kernel]
    options = {"stride": draw(st.sampled_from([1, 1, 2])), "padding": draw(sizes(2, 0))}
    options |= {"groups": groups, "dilation": dilation}
    widths = [groups * draw(sizes(40 // groups)) for _ in range(2)]
    layer = draw(sizes(3)), *widths, size, kernel, draw(st.booleans())
    if is_transposed:
        return samples.transposed(
            *layer, output_padding=draw(sizes(options["stride"])) - 1, **options
        )
    if is_fused:
        options["pool"] = draw(st.sampled_from([None, "max", "avg"]))
    return samples.conv(*layer, is_fused and axes == 2 and draw(st.booleans()), **options)


@st.composite
def observations(draw, has_components):
    batch, d = draw(sizes(20)), draw(sizes(40))
    options = {"k": draw(sizes(min(d, 3)))} if has_components else {}
    n, weighted = draw(sizes(300, 5 * d + 20 if has_components else 2)), draw(st.booleans())
    return samples.observations(batch, n, d, weighted=weighted, **options)


def machines(**options):
    shapes = st.tuples(sizes(70), sizes(200), sizes(140))
    return st.builds(
        lambda shape, grey: samples.rbm(*shape, grey=grey, **options), shapes, st.booleans()
    )


def matrices(make, **options):
    return st.builds(lambda *shape: make(*shape, **options), sizes(40), sizes(20))


def rectangles(**options):
    shapes = st.tuples(sizes(40), sizes(20), sizes(20))
    return shapes.map(lambda shape: samples.rectangles(*shape, **options))


@st.composite
def clouds(draw):
    n, queries = draw(sizes(600, 2)), draw(st.none() | sizes(60))
    options = {"k": draw(sizes(min(n - 1, 80))), "metric": draw(st.sampled_from(METRICS))}
    return samples.clouds(draw(sizes(2)), n, draw(sizes(40, 3)), queries=queries, **options)


STRATEGIES = {
    "conv2d_relu": convolutions(2, is_fused=True),
    "conv2d": convolutions(2),
    "conv1d": convolutions(1),
    "conv_transpose2d": convolutions(2, is_transposed=True),
    "conv1d_relu": convolutions(1, is_fused=True),
    "linear_relu": st.builds(samples.dense, sizes(320), sizes(300), sizes(300)),
    "batch_norm": st.builds(
        samples.normalised, sizes(5, 3), sizes(70), sizes(9), sizes(20, 4), training=st.booleans()
    ),
    "covariance": observations(has_components=False),
    "pca": observations(has_components=True),
    **dict.fromkeys(("eigh", "eigvalsh"), matrices(samples.matrices)),
    **dict.fromkeys(("sqrtm", "invsqrtm", "logm", "expm"), matrices(samples.positive)),
    "clamp_eigenvalues": matrices(samples.positive, min=0.5),
    "svd": rectangles(full_matrices=False),
    **dict.fromkeys(("svdvals", "polar"), rectangles()),
    "nearest_neighbors": clouds(),
    "gibbs": machines(steps=2),
    "free_energy": machines(),
}
guards = st.booleans().map(guard_pages)
relayouts = st.sampled_from([torch.clone, *RELAYOUTS])


def draw_tensors(op, data):
    torch.manual_seed(data.draw(sizes(99)))
    sample = data.draw(STRATEGIES[op.name])
    # In float32, one sample in a million falls on the other side of its threshold.
    dtypes = [torch.float64] if op.is_random else [torch.float32, torch.float64]
    dtype = data.draw(st.sampled_from(dtypes))
    return {
        key: data.draw(relayouts)(t.to(dtype)) for key, t in sample.tensors.items()
    }, sample.options


@each(samples.OPS)
@given(data=st.data())
def test_values_and_gradients(op, data):
    tensors, options = draw_tensors(op, data)
    tensors, exact = leaves(tensors), leaves(doubled(tensors))
    with mlfast.use_backend("reference"):
        expected = run(op, exact, options)
    cotangents = [torch.randn(out.shape) for out in expected]
    if op.ambiguous:
        cotangents[0][op.ambiguous(**exact, **options)] = 0
    with data.draw(guards), on_backend("numba"):
        outputs = run(op, tensors, options)
        assert_near(outputs, expected, op.slack)
        if not op.is_random:
            actual = gradients(outputs, tensors, cotangents)
            assert_near(actual, gradients(expected, exact, cotangents), op.slack)


@each([op for op in samples.OPS if op.name not in ("gibbs", "free_energy")])  # which refuse them
@given(data=st.data())
def test_special_values(op, data):
    tensors, options = draw_tensors(op, data)
    first = next(iter(tensors.values()))
    # A finite change to a matrix could make its eigenvalues negative or equal.
    values = st.sampled_from(SPECIAL[:3] if "A" in tensors else SPECIAL)
    for _ in range(data.draw(sizes(3))):
        index = [data.draw(sizes(size - 1, 0)) for size in first.shape]
        index[-2:] = sorted(index[-2:], reverse=True) if op.is_symmetric else index[-2:]
        first[tuple(index)] = data.draw(values)
    with mlfast.use_backend("reference"):
        expected = run(op, doubled(tensors), options)
    with data.draw(guards), on_backend("numba"):
        outputs = run(op, tensors, options)
    for out, exact in zip(outputs, expected, strict=True):
        assert out.isfinite().equal(exact.isfinite())
        assert_near(out[exact.isfinite()], exact[exact.isfinite()], op.slack)


def assert_trains_like_the_reference(start, train, guard):
    results = []
    for backend in ("numba", "reference"):
        torch.manual_seed(1)
        with guard if backend == "numba" else torch.enable_grad(), on_backend(backend):
            train(model := copy.deepcopy(start.double()))
        results.append(model.state_dict())
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-12)


@given(st.lists(sizes(110), min_size=2, max_size=4), sizes(150), sizes(150), relayouts, guards)
def test_dense_training(widths, rows, batch_size, relayout, guard):
    data = relayout(torch.randn(rows, widths[0]).double()), torch.randint(widths[-1], (rows,))
    assert_trains_like_the_reference(
        MLP(widths[0], widths[1:-1], widths[-1]),
        lambda model: quiet(model, optimizer="sgd", lr=0.01, epochs=1, batch_size=batch_size).fit(
            data
        ),
        guard,
    )


@given(sizes(140), sizes(140), sizes(100, 4), st.none() | sizes(100), relayouts, guards)
def test_rbm_training(n_visible, n_hidden, batch_size, chains, relayout, guard):
    data = relayout(torch.rand(100, n_visible).double())
    settings = {"batch_size": batch_size, "method": "pcd" if chains else "cd", "chains": chains}
    assert_trains_like_the_reference(
        RBM(n_visible, n_hidden),
        lambda rbm: rbm.fit(data, epochs=1, progress=False, **settings),
        guard,
    )


@pytest.mark.parametrize(("at_end", "index"), [(True, 5), (False, -1)])
def test_the_guard_catches_a_stray_read(at_end, index, tmp_path):
    (tmp_path / "stray.py").write_text(f"""
import resource, torch
from mlfast.kernels.cpu.threads import launch
from tests.guard_pages import guard_pages

def read(task, values, index):
    values[0] = values[index]

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with guard_pages({at_end}):
    for index in (4, {index}):
        launch(read, torch.zeros(5), index, tasks=1, cost=1)
        print("read", index, flush=True)
""")
    program = f"import runpy; runpy.run_path({str(tmp_path / 'stray.py')!r})"
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, check=False
    )
    assert (result.stdout, result.returncode < 0) == (b"read 4\n", True)
