import math

import pytest
import torch
from torch import nn

from mlfast import EarlyStopping
from tests.training.helpers import quiet


class Counting(nn.Module):
    """Its weight and its buffer count the epochs, and its validation losses are scripted."""

    def __init__(self, losses):
        super().__init__()
        self.weight, self.script = nn.Parameter(torch.zeros(())), iter(losses)
        self.register_buffer("epochs", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.epochs += 1
            return -self.weight * x
        return x * (next(self.script) if len(x) == 3 else 0)


def run_with_losses(losses, stopping, model=None, **settings):
    model = model or Counting(losses)
    settings = {"epochs": len(losses), "optimizer": "sgd", "lr": 1} | settings
    trainer = quiet(model, loss=lambda out, _: out.mean(), early_stopping=stopping, **settings)
    history = trainer.fit((torch.ones(1),) * 2, (torch.ones(3),) * 2)
    kept = history.epochs if history.best_epoch is None else history.best_epoch + 1
    assert model.weight == model.epochs == kept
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
    with pytest.raises(ValueError, match="mode must be 'min' or 'max' to monitor 'val_kappa'"):
        EarlyStopping(monitor="val_kappa")
    with pytest.raises(ValueError, match="patience must be at least 1"):
        EarlyStopping(0)
    with pytest.raises(ValueError, match=r"monitor must be one of .*val_loss, got 'val_accuracy'"):
        run_with_losses([1], EarlyStopping(monitor="val_accuracy"))


def test_no_epoch_is_best_if_all_are_nan():
    assert run_with_losses([math.nan] * 2, EarlyStopping()).best_epoch is None


def test_patience_that_runs_out_on_nan_alone_is_an_error():
    with pytest.raises(ValueError, match="val_loss was not finite in any epoch"):
        run_with_losses([math.nan] * 5, EarlyStopping(2))


def test_patience_carries_over_a_checkpoint(tmp_path):
    losses, path = [2, 1, 3, 3, 3, 0], tmp_path / "run"
    run_with_losses(losses, EarlyStopping(3), checkpoint=path, epochs=4)
    history = run_with_losses(losses, EarlyStopping(3), Counting(losses[4:]), checkpoint=path)
    assert (history["val_loss"], history.best_epoch) == (losses[:5], 1)
