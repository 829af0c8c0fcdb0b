import math

import pytest
import torch

from mlfast import ops
from tests.accuracy import assert_near


@pytest.mark.parametrize("field", [100, 1e30])
def test_large_fields_do_not_overflow(field, backend):
    hidden_bias = torch.tensor([field, -field], dtype=torch.float32, requires_grad=True)
    energy = ops.free_energy(torch.ones(1, 3), torch.zeros(3, 2), torch.zeros(3), hidden_bias)
    assert_near(energy, torch.tensor([-field], dtype=torch.float64))
    energy.backward()
    assert_near(hidden_bias.grad, torch.tensor([-1.0, 0.0]))


def test_nan_weight_of_a_unit_that_is_off_still_shows(backend):
    weight = torch.zeros(3, 2)
    weight[1, 1] = math.nan
    assert ops.free_energy(torch.zeros(4, 3), weight, torch.zeros(3), torch.zeros(2)).isnan().all()
