import copy

import pytest
import torch
from torch import nn

from mlfast.models import CNN, RBM
from tests.training.helpers import blobs, quiet

pytestmark = pytest.mark.gpu


def trained(start, data, **settings):
    torch.manual_seed(1)
    model = copy.deepcopy(start)
    history = quiet(model, **{"optimizer": "sgd", "lr": 0.01} | settings).fit(data)
    return torch.tensor(history["loss"]), {k: v.cpu() for k, v in model.state_dict().items()}


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_matches_the_cpu(cuda_graph):
    model, data = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)), blobs()
    expected = trained(model, data)
    found = trained(model.cuda(), data, cuda_graph=cuda_graph)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_mixed_precision_in_a_graph(precision):
    y = torch.arange(320) % 2
    data = torch.randn(320, 1, 8, 8) + y[:, None, None, None], y
    settings = {"mixed_precision": precision, "cuda_graph": True, "optimizer": "adam"}
    losses, _ = trained(CNN((1, 8, 8), (8,), 8, 2).cuda(), data, **settings)
    assert losses[-1] < losses[0] / 3


def test_resumes_with_the_devices_random_state(tmp_path):
    model, data = nn.Sequential(nn.Dropout(), nn.Linear(4, 3)).cuda(), blobs()
    trained(model, data, epochs=2, checkpoint=tmp_path / "run")
    torch.testing.assert_close(
        trained(model, data, checkpoint=tmp_path / "run"), trained(model, data)
    )


@pytest.mark.parametrize("method", ["cd", "pcd", "pt"])
def test_rbm(method):
    stripes, rbm = torch.eye(3).repeat_interleave(4, 1).repeat(40, 1), RBM(12, 8).cuda()
    rbm.fit(stripes, epochs=30, batch_size=20, lr=0.3, method=method, progress=False)
    assert rbm.log_likelihood(stripes).mean() > -3.5
