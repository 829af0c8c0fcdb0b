import math

import pytest
import torch
from torch import nn

from mlfast import EarlyStopping, History
from mlfast.training.loop import Loop


def run_with_losses(losses, stopping):
    """Train a model whose weight and buffer count the epochs, with these validation losses."""
    model, script = nn.BatchNorm1d(1), iter(losses)
    model.bias.requires_grad_(False)

    def step(_):
        model.bias += 1
        model.running_mean += 1
        return {"loss": torch.zeros(())}

    loop = Loop(len(losses), 1, stopping, progress=False)
    data = loop.batches(model, ("x",), torch.zeros(1), torch.zeros(1))
    history = loop.run(model, step, lambda _: {"loss": torch.tensor(next(script))}, *data)
    assert model.bias == model.running_mean == history.best_epoch + 1
    return history


@pytest.mark.parametrize(
    ("losses", "stopping", "epochs_run", "best_epoch"),
    [
        ([3, 1, 2], EarlyStopping(), 3, 1),
        ([1, math.nan], EarlyStopping(), 2, 0),
        ([math.nan, 4, 5, 5, 0], EarlyStopping(2), 4, 1),
        ([2, 2, 2, 0], EarlyStopping(2), 3, 0),
        ([3, 2.9, 2.8, 0], EarlyStopping(2, min_delta=0.5), 3, 2),
        ([1, 3, 2, 9], EarlyStopping(1, mode="max"), 3, 1),
    ],
)
def test_stops_and_restores_the_best_weights_and_buffers(losses, stopping, epochs_run, best_epoch):
    history = run_with_losses(losses, stopping)
    assert (history.epochs, history.best_epoch) == (epochs_run, best_epoch)


def test_bad_settings():
    with pytest.raises(ValueError, match="mode must be 'min' or 'max' to monitor 'val_f1'"):
        EarlyStopping(monitor="val_f1")
    with pytest.raises(ValueError, match="patience must be at least 1"):
        EarlyStopping(0)
    with pytest.raises(ValueError, match=r"monitor must be one of .*val_loss, got 'val_accuracy'"):
        run_with_losses([1], EarlyStopping(monitor="val_accuracy"))


def test_no_epoch_is_best_if_all_are_nan():
    assert EarlyStopping().best_epoch(History(val_loss=[math.nan] * 2)) is None
