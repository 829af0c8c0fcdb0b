"""Greedy layer-wise pre-training."""

from typing import Any

import torch
from torch import Tensor, nn

from mlfast.models.mlp import MLP
from mlfast.models.rbm.model import RBM
from mlfast.training.columns import Columns, place
from mlfast.training.data import open_data

_ROWS_AT_ONCE = 1024


def pretrain(mlp: MLP, data: Any, *, units: str = "bernoulli", **settings: Any) -> list[RBM]:
    """Set each hidden layer of `mlp` to an RBM that is trained on the layer below's activity.

    Parameters
    ----------
    mlp : MLP
        With sigmoid units. Its output layer is left alone, and so is all of it if anything fails.
    data : array, tensor, Dataset or DataLoader
        It is read into memory. Labels are ignored.
    units : {"bernoulli", "gaussian"}
        The visible units of the first RBM.
    **settings
        For each `RBM.fit`, but for `validation` and `checkpoint`, which belong to one layer.

    Returns
    -------
    list of RBM

    Examples
    --------
    >>> mlp = MLP(6, (5, 4), 2, activation="sigmoid")
    >>> pretrain(mlp, torch.eye(6), epochs=1, progress=False)
    [RBM(6, 5, units='bernoulli'), RBM(5, 4, units='bernoulli')]
    """
    stack: Any = [m for m in getattr(mlp, "layers", ()) if not isinstance(m, nn.Dropout)]
    layers, activations = stack[:-1:2], stack[1::2]
    if not isinstance(mlp, MLP) or not all(isinstance(m, nn.Sigmoid) for m in activations):
        raise ValueError("mlp must be an MLP with activation='sigmoid', as an RBM's units are")
    if misplaced := settings.keys() & {"validation", "checkpoint"}:
        raise TypeError(f"pretrain takes no {' or '.join(sorted(misplaced))}")
    like: Tensor = next(mlp.parameters())
    columns = Columns(("data",), lambda rows: [place("data", rows, like)])
    batches = open_data(data, columns, _ROWS_AT_ONCE, shuffle=False).batches()
    activity, rbms = (
        torch.cat([rows.reshape(len(rows), -1) for (rows,), *_ in batches]),
        list[RBM](),
    )
    for layer in layers:
        rbm = RBM(layer.in_features, layer.out_features, units="bernoulli" if rbms else units)
        rbm.to(like).fit(activity, **settings)
        activity = rbm.transform(activity)
        rbms.append(rbm)
    for layer, rbm in zip(layers, rbms, strict=True):
        layer.load_state_dict({"weight": rbm.weight.T, "bias": rbm.hidden_bias})
    return rbms
