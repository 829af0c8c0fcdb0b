import pytest
import torch
import torch.nn.functional as F

import mlfast
from mlfast.models import CNN
from tests.accuracy import assert_identical, assert_near


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((3, 18, 14), {}),
        ((3, 25, 19), {"kernel_size": (5, 2), "stride": (2, 1), "pool": "avg"}),
        ((2, 100), {"kernel_size": 4, "pool_size": (5, 3)}),
        ((2, 31), {"stride": 3, "pool": None}),
    ],
)
def test_computes_the_stock_network(shape, settings, backend):
    model, x, axes = CNN(shape, (8, 16), 20, 5, **settings), torch.rand(4, *shape), len(shape) - 1
    logits, config, x = model(x), model.double().config, x.double()
    for block, size, stride, window in zip(
        model.features, config["kernel_size"], config["stride"], config["pool_size"], strict=True
    ):
        x = getattr(F, f"conv{axes}d")(x, block.weight, block.bias, stride, size // 2).relu()
        if config["pool"]:
            x = getattr(F, f"{config['pool']}_pool{axes}d")(x, window)
    assert_near(logits, model.head(x.movedim(1, -1).flatten(1)))


def test_a_single_channel_needs_no_axis():
    model, images = CNN((1, 8, 8), (8,), (), 2), torch.rand(5, 8, 8)
    assert_identical(model(images), model(images[:, None]))


def test_bad_shapes():
    with pytest.raises(ValueError, match="too small for 3 blocks"):
        CNN((1, 4, 4), (8, 8, 8), 10, 2)
    with pytest.raises(ValueError, match="one for each of 3 blocks"):
        CNN((1, 64), (8, 8, 8), 10, 2, kernel_size=(3, 3))
    with pytest.raises(ValueError, match=r"x must be \(batch, \*\(3, 8, 8\)\)"):
        CNN((3, 8, 8), (8,), (), 2)(torch.zeros(5, 8, 8, 3))


@pytest.mark.parametrize("shape", [(2, 9, 9), (2, 20)])
@pytest.mark.parametrize("pool", ["max", "avg", None])
def test_batch_norm_and_dropout(shape, pool, tmp_path):
    model = CNN(shape, (4, 6), 5, 3, pool=pool, batch_norm=True, dropout=0.25)
    x, norms = torch.randn(8, *shape), [block[1] for block in model.features]
    assert not model(x).equal(model(x))
    assert [norm.num_batches_tracked for norm in norms] == [2, 2]
    mlfast.save(model.eval(), tmp_path / "model")
    assert mlfast.load(tmp_path / "model")(x).equal(model(x))
    with pytest.raises(ValueError, match="dropout must be"):
        CNN(shape, (4,), 5, 3, dropout=1)
