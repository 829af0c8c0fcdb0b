import pytest
import torch
from torch import nn

from mlfast.nn import ConvReLU1d, ConvReLU2d, LinearReLU
from tests.accuracy import assert_near


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", ["same", (0, 1)], ids=str)
def test_conv_relu_2d_matches_the_stock_layers(mode, padding, backend):
    stock = nn.Conv2d(8, 5, 3, padding=padding, padding_mode=mode)
    fused = ConvReLU2d(8, 5, 3, padding=padding, padding_mode=mode, pool="max")
    fused.load_state_dict(stock.state_dict())
    images = torch.randn(2, 8, 9, 11)
    assert_near(fused(images), nn.MaxPool2d(2)(stock(images).relu()))


@pytest.mark.parametrize("mode", ["zeros", "circular"])
def test_conv_relu_1d_matches_the_stock_layers(mode, backend):
    stock = nn.Conv1d(4, 6, 4, padding="same", padding_mode=mode)
    fused = ConvReLU1d(4, 6, 4, padding="same", padding_mode=mode, pool="avg", pool_size=3)
    fused.load_state_dict(stock.state_dict())
    signals = torch.randn(2, 4, 20)
    assert_near(fused(signals), nn.AvgPool1d(3)(stock(signals).relu()))


def test_linear_relu_matches_the_stock_layers():
    stock, fused, rows = nn.Linear(7, 5), LinearReLU(7, 5), torch.randn(3, 7)
    fused.load_state_dict(stock.state_dict())
    assert_near(fused(rows), stock(rows).relu())
