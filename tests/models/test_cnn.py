import pytest
import torch

from mlfast.cli import stock
from mlfast.models import CNN
from tests.accuracy import assert_near


def test_computes_the_stock_network(backend):
    architecture = (3, 18, 14), (8, 16), 20, 5
    ours, theirs = CNN(*architecture), stock.cnn(*architecture)
    for our_parameter, their_parameter in zip(ours.parameters(), theirs.parameters(), strict=True):
        their_parameter.data.copy_(our_parameter)
    images = torch.rand(4, 3, 18, 14)
    assert_near(ours(images), theirs.double()(images.double()))


def test_bad_shapes():
    with pytest.raises(ValueError, match="too small"):
        CNN((1, 4, 4), (8, 8, 8), 10, 2)
    with pytest.raises(ValueError, match="images must be"):
        CNN((1, 8, 8), (8,), (), 2)(torch.zeros(5, 8, 8))
