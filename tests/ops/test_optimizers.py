from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim import Adam, AdamW

from mlfast.ops.optimizers import take_step
from tests.accuracy import assert_identical


def trained(step, kind=Adam, **options):
    """The last parameter gets a gradient only in some steps, and the first in none."""
    torch.manual_seed(0)
    frozen, *parameters = (nn.Parameter(torch.randn(5, 3)) for _ in range(3))
    optimizer = kind([frozen.requires_grad_(False), *parameters], fused=True, **options)
    for index, count in enumerate([1, 2, 2, 2, 1, 2]):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 0.1 / (1 + index)
        sum(parameter.sin().sum() for parameter in parameters[:count]).backward()
        step(optimizer)
    return parameters, optimizer.state_dict()["state"]


@pytest.mark.parametrize("kind", [Adam, AdamW])
@pytest.mark.parametrize(
    "options",
    [{}, {"weight_decay": 0.1, "betas": (0.5, 0.6)}, {"amsgrad": True}, {"maximize": True}],
)
def test_steps_are_torchs(kind, options):
    expected = trained(kind.step, kind, **options)
    assert_identical(trained(take_step, kind, **options), expected)


def test_usual_steps_skip_the_optimiser():
    with mock.patch.object(Adam, "step", autospec=True, side_effect=Adam.step) as step:
        trained(take_step)
    assert step.call_count == 2  # which made each parameter's state


def test_hooks_see_every_step():
    hook = mock.Mock(return_value=None)

    def with_hook(optimizer):
        with optimizer.register_step_post_hook(hook):
            take_step(optimizer)

    trained(with_hook)
    assert hook.call_count == 6
