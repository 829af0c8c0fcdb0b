from unittest import mock

import pytest
import torch
from torch import nn

from mlfast.graph import dict_writes, sentinel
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


@pytest.mark.parametrize("rank", [1, 4])
@pytest.mark.parametrize("move", MOVES)
def test_sees_a_tensor_move(move, rank):
    tensors = [torch.ones(3), torch.ones(100).as_strided([2] * rank, [2] * rank).detach()]
    watching = TensorSentinel(tensors)
    assert not watching.may_have_changed()
    MOVES[move](tensors[1])
    assert watching.may_have_changed()


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "inplace", True),
        lambda layer: setattr(layer, "note", 0),
        lambda layer: delattr(layer, "inplace"),
        lambda layer: setattr(layer, "__class__", nn.SiLU),
        lambda layer: setattr(layer, "__dict__", vars(nn.ReLU(inplace=True))),
        lambda layer: layer._buffers.update({"scale": torch.ones(1)}),
        lambda layer: layer.register_forward_hook(print),
    ],
)
@pytest.mark.parametrize("has_watcher", [True, False])
def test_sees_an_object_change(change, has_watcher):
    layer, watcher = nn.ReLU(), dict_writes._watcher() if has_watcher else None
    with mock.patch.object(dict_writes, "_watcher", return_value=watcher):
        watching = ObjectSentinel([layer], [vars(layer), layer._buffers, layer._forward_hooks])
    layer(torch.ones(1))
    assert not any(watching.has_changed() for _ in range(3))
    change(layer)
    assert all(watching.has_changed() for _ in range(3))


def test_asks_no_dict_while_none_is_written_to():
    watching = ObjectSentinel([], [{"a": 1}, {"b": 2}])
    assert not any(watching.has_changed() for _ in range(2))
    with mock.patch.object(sentinel, "dict_version", wraps=sentinel.dict_version) as asked:
        assert not watching.has_changed()
    assert not asked.called
