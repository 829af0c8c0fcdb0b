"""Which path CUDA tensors take by default. Fake tensors show that without a GPU."""

import functools
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from mlfast import ops
from mlfast.ops.covariance import Observations
from mlfast.ops.dispatch import availability, trials
from mlfast.ops.pca import _through_squares
from tests.backends import pretending
from tests.ops.calls import KernelCalls

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="torch was built without CUDA")


def first_try_of_pca(x):
    """`ops.pca` goes on by the values that this gives, and a fake tensor has none."""
    return _through_squares(Observations(x, None, 1), 2)


@pytest.fixture
def has_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())


@pytest.fixture(autouse=True)
def tried(monkeypatch, nothing_tried):
    """Stands in for the kernels' trials, which fake tensors cannot serve."""
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with mock.patch.object(trials, "_run") as run:
        yield run


POOLED = functools.partial(ops.conv2d_relu, pool="max")
LARGE_LAYER = [(256, 3, 66, 66), (32, 3, 3, 3)]
CALLS = {
    "large pooled layer": (POOLED, LARGE_LAYER, ["_convolution"]),
    "small layer": (POOLED, [(2, 3, 8, 8), (32, 3, 3, 3)], []),
    "transposed layer": (ops.conv_transpose2d, [(256, 3, 66, 66), (3, 32, 3, 3)], []),
    "covariance": (ops.covariance, [(9, 99, 9)], ["_moments"]),
    "gibbs": (ops.gibbs, [(9, 6), (6, 4), (6,), (4,)], ["_gibbs"]),
    "small eigh": (ops.eigh, [(1, 32, 32)], ["_eigh"]),
    "large eigh": (ops.eigh, [(20_000, 33, 33)], []),
    "eigvalsh": (ops.eigvalsh, [(9, 3, 3)], ["_eigvalsh"]),
    "point clouds": (first_try_of_pca, [(9, 32, 3)], ["_small_pca"]),
    "no GPU kernel": (ops.free_energy, [(9999, 784), (784, 256), (784,), (256,)], []),
}


def kernel_ops(function, shapes, missing=None):
    with pretending("cuda", missing), pretending("triton", missing), FakeTensorMode():
        tensors = [torch.empty(shape, device="cuda:0") for shape in shapes]
        with KernelCalls() as recorder:
            function(*tensors)
    return [op.name().removeprefix("mlfast::") for op, _ in recorder.calls]


@pytest.mark.parametrize(("function", "shapes", "expected"), CALLS.values(), ids=CALLS)
def test_default_path(function, shapes, expected, tried):
    assert kernel_ops(function, shapes, missing="it is not installed") == []
    assert kernel_ops(function, shapes) == kernel_ops(function, shapes) == expected
    assert tried.call_count == len(expected)


@pytest.mark.parametrize("name", [name for name, call in CALLS.items() if call[2]])
def test_kernel_that_fails_its_trial_leaves_the_call_to_torch(name, tried):
    function, shapes, (kernel,) = CALLS[name]
    tried.side_effect = [ArithmeticError("wrong"), None, None]
    with pytest.warns(RuntimeWarning, match="failed its check on cuda:0.*wrong") as warnings:
        assert kernel not in kernel_ops(function, shapes) + kernel_ops(function, shapes)
    assert len(warnings) == 1


def test_trial_has_the_dtype_that_autocast_gives_the_kernel(tried, has_gpu):
    with torch.autocast("cuda", torch.float16):
        assert kernel_ops(POOLED, LARGE_LAYER) == ["_convolution"]
        assert kernel_ops(ops.eigh, [(9, 3, 3)]) == ["_eigh"]
    assert [call.args[-1] for call in tried.call_args_list] == [torch.float16, torch.float32]


def test_no_trial_while_a_graph_is_captured(tried):
    captured = mock.patch("torch.cuda.is_current_stream_capturing", return_value=True)
    with captured:
        assert kernel_ops(POOLED, LARGE_LAYER) == []
    tried.assert_not_called()
    assert kernel_ops(POOLED, LARGE_LAYER) == ["_convolution"]
    with captured:
        assert kernel_ops(POOLED, LARGE_LAYER) == ["_convolution"]


def test_triton_needs_pythons_headers(has_gpu, monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setenv("CC", "gcc")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("sysconfig.get_path", lambda _: tmp_path)
    missing = functools.partial(availability._missing_for_triton.__wrapped__, torch.device("cuda"))
    assert "Python's headers" in missing()
    (tmp_path / "Python.h").touch()
    assert missing() is None


def test_compiler_takes_the_same_path(tried):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    with pretending("cuda"), FakeTensorMode():
        torch.compile(ops.eigh, fullgraph=True, backend=record)(
            torch.empty(9, 3, 3, device="cuda:0")
        )
    assert "mlfast._eigh" in graphs[0]
    tried.assert_called_once()


@pytest.mark.parametrize(
    ("load", "message"),
    [
        ({"side_effect": ModuleNotFoundError}, "not built"),
        ({"side_effect": ImportError("old libstdc++")}, "does not load: old libstdc++"),
        ({"return_value": mock.Mock(load_error=lambda: "old driver")}, "does not load: old driver"),
    ],
)
def test_unusable_extension_is_explained(load, message, has_gpu):
    with mock.patch.object(availability.extension, "load", **load):
        assert message in availability._missing_for_cuda.__wrapped__(torch.device("cuda"))
