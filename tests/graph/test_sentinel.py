from unittest import mock

import pytest
import torch
from torch import nn

from mlfast.graph import sentinel
from mlfast.graph.sentinel import ObjectSentinel, TensorSentinel

MOVES = {
    "new data": lambda x: setattr(x, "data", x.clone()),
    "offset": lambda x: x.as_strided_(x.shape, x.stride(), 1),
    "size": lambda x: setattr(x, "data", x[..., :1]),
    "stride": lambda x: x.as_strided_(x.shape, (*x.stride()[:-1], 0)),
    "rank": lambda x: x.unsqueeze_(-1),
    "grown storage": lambda x: x.untyped_storage().resize_(1 << 20),
    "swap": lambda x: torch.utils.swap_tensors(x, x.clone()),
}


@pytest.mark.parametrize("rank", [1, 4, 5, 6])
@pytest.mark.parametrize("move", MOVES)
def test_sees_a_tensor_move(move, rank):
    tensors = [torch.ones(3), torch.ones(100).as_strided([2] * rank, [2] * rank).detach()]
    watching = TensorSentinel(tensors)
    assert watching.may_have_changed() == (rank > 5)
    MOVES[move](tensors[1])
    assert watching.may_have_changed()


@pytest.mark.parametrize("knows_versions", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "inplace", True),
        lambda layer: setattr(layer, "note", 0),
        lambda layer: delattr(layer, "inplace"),
        lambda layer: setattr(layer, "__class__", nn.SiLU),
    ],
)
def test_sees_an_object_change(change, knows_versions):
    layer, offset = nn.ReLU(), sentinel._version_offset() if knows_versions else None
    with mock.patch.object(sentinel, "_version_offset", return_value=offset):
        watching = ObjectSentinel([layer], [vars(layer)])
    layer(torch.ones(1))
    assert not watching.has_changed()
    change(layer)
    assert watching.has_changed()
