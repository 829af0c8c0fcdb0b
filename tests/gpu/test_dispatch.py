"""Which path CUDA tensors take by default. Fake tensors show that without a GPU."""

from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from mlfast import ops
from mlfast.ops.covariance import Observations
from mlfast.ops.dispatch import availability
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


CALLS = {
    "small eigh": (ops.eigh, [(1, 32, 32)], ["_eigh"]),
    "large eigh": (ops.eigh, [(20_000, 33, 33)], []),
    "eigvalsh": (ops.eigvalsh, [(9, 3, 3)], ["_eigvalsh"]),
    "point clouds": (first_try_of_pca, [(9, 32, 3)], ["_small_pca"]),
    "no GPU kernel": (ops.free_energy, [(9999, 784), (784, 256), (784,), (256,)], []),
}


def kernel_ops(function, shapes, missing=None):
    with pretending("cuda", missing), FakeTensorMode():
        tensors = [torch.empty(shape, device="cuda:0") for shape in shapes]
        with KernelCalls() as recorder:
            function(*tensors)
    return [op.name().removeprefix("mlfast::") for op, _ in recorder.calls]


@pytest.mark.parametrize(("function", "shapes", "expected"), CALLS.values(), ids=CALLS)
def test_default_path(function, shapes, expected):
    assert kernel_ops(function, shapes) == expected
    assert kernel_ops(function, shapes, missing="its extension is not built") == []


def test_compiler_takes_the_same_path():
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    with pretending("cuda"), FakeTensorMode():
        torch.compile(ops.eigh, fullgraph=True, backend=record)(
            torch.empty(9, 3, 3, device="cuda:0")
        )
    assert "mlfast._eigh" in graphs[0]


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
