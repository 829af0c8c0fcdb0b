import pytest
import torch
from torch import nn

from mlfast.nn import ConvReLU2d
from tests.accuracy import assert_near


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", ["same", (0, 1)], ids=str)
def test_conv_relu_2d_matches_the_stock_layers(mode, padding, backend):
    stock = nn.Conv2d(8, 5, 3, padding=padding, padding_mode=mode)
    fused = ConvReLU2d(8, 5, 3, padding=padding, padding_mode=mode, pool="max")
    fused.load_state_dict(stock.state_dict())
    images = torch.randn(2, 8, 9, 11)
    assert_near(fused(images), nn.MaxPool2d(2)(stock(images).relu()))
