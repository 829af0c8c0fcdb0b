import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mlfast
from mlfast import ops
from mlfast.kernels.gpu.rbm import gibbs as kernel
from mlfast.kernels.gpu.rbm import tickets
from mlfast.kernels.gpu.rbm.matrices import split_matrix
from tests.accuracy import assert_identical, assert_near
from tests.backends import IS_INTERPRETED, on_backend
from tests.gpu.triton.tensors import spread_out


def model(n_visible, n_hidden):
    weight = torch.randn(n_visible, n_hidden) * 3 / math.sqrt(n_visible)
    return weight, torch.randn(n_visible), torch.randn(n_hidden)


def one_hot(chains, groups, n_states):
    return F.one_hot(torch.randint(n_states, (chains, groups)), n_states).flatten(1).float()


def gibbs(device, *tensors, **options):
    """From the same seed on any device."""
    options = {key: v.to(device) if torch.is_tensor(v) else v for key, v in options.items()}
    generator = torch.Generator().manual_seed(7)
    return [
        t.cpu() for t in ops.gibbs(*(t.to(device) for t in tensors), **options, generator=generator)
    ]


def assert_same_chains(device, start, *parameters, **options):
    with on_backend("triton") as kernels:
        actual = gibbs(device, start, *parameters, **options)
    with mlfast.use_backend("reference"):
        expected = gibbs("cpu", start, *(p.double() for p in parameters), **options)
    assert_near(actual, expected)
    return kernels


CHAINS = {
    "one unit": lambda: (torch.ones(1, 1), 1, {}),
    "grey start": lambda: (torch.rand(131, 70), 33, {}),
    "tempered": lambda: (torch.rand(9, 20), 130, {"beta": torch.linspace(0, 2, 9)}),
    "clamped": lambda: (torch.rand(20, 66), 9, {"clamp": torch.rand(20, 66) < 0.5}),
    "gaussian": lambda: (torch.randn(30, 90), 9, {"units": "gaussian", "beta": 0.5}),
    "potts": lambda: (one_hot(40, 10, 7), 9, {"units": "potts", "n_states": 7, "beta": 0.8}),
    "potts, clamped": lambda: (
        one_hot(5, 2, 40),
        4,
        {"units": "potts", "n_states": 40, "clamp": torch.arange(80) < 40},
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_one_launch_runs_the_chains_of_the_reference(name, device):
    start, n_hidden, options = CHAINS[name]()
    kernels = assert_same_chains(
        device, start, *model(start.shape[1], n_hidden), steps=3, **options
    )
    assert kernels.count("run_chains") == 1


def test_long_run_is_cut_without_changing_the_chain(device, monkeypatch):
    monkeypatch.setattr(kernel, "PROGRAMS_AT_ONCE", 4)
    kernels = assert_same_chains(device, torch.rand(9, 5), *model(5, 4), steps=5)
    assert kernels.count("run_chains") == 3


def test_infinite_biases_pin_units(device):
    bias = torch.tensor([-math.inf, -1000, 1000, math.inf])
    with on_backend("triton"):
        layers = gibbs(device, torch.zeros(99, 4), model(4, 4)[0], bias, bias, steps=2)
    assert_identical(layers, [(bias > 0).float().expand(99, 4)] * 2)


def test_any_strides_and_offsets_past_32_bits(device):
    weight, *biases = (p.to(device) for p in model(5, 4))
    start = spread_out(torch.rand(3, 5), (2**30 + 1, 3), device)
    spaced = [bias.repeat_interleave(2)[::2] for bias in biases]
    assert_same_chains(device, start, weight.T.contiguous().T, *spaced, clamp=torch.arange(5) < 2)


def test_the_parts_of_a_weight_add_up_exactly(device):
    weight = torch.randn(70, 5) * 10.0 ** torch.randint(-25, 35, (70, 5))
    weight[0, 0] = torch.finfo(torch.float32).max
    parts = split_matrix(weight.to(device), 64, 64).cpu()
    assert_identical(parts.double().sum(0), F.pad(weight.double(), (0, 59, 0, 58)))


if IS_INTERPRETED:

    @pytest.mark.parametrize("options", [{}, {"units": "potts", "n_states": 5}], ids=str)
    def test_programs_wait_for_all_that_share_their_memory(options, monkeypatch):
        """The interpreter runs programs in turn, so their results cannot show a missing wait."""
        from tests.gpu.triton.memory import joined, watched_memory

        waits, launches = [], {}
        monkeypatch.setattr(
            tickets, "wait", lambda *pair: waits.append([x.handle.data.item() for x in pair])
        )
        with (
            on_backend("triton"),
            watched_memory(lambda name, _, ran: launches.update({name: ran})),
        ):
            gibbs("cpu", one_hot(129, 13, 5), *model(65, 3), steps=2, **options)

        programs = launches["run_chains"]
        writes = [joined(program.writes) for program in programs]
        uses = [np.unique(joined(program.reads + program.writes)) for program in programs]
        # How many programs with earlier tickets signal on the same counter.
        places = [sum(other == own for other, _ in waits[:n]) for n, (own, _) in enumerate(waits)]
        conflicts = 0
        for early, late in itertools.combinations(range(len(programs)), 2):
            (early_counter, early_count), (counter, count) = waits[early], waits[late]
            assert count <= places[late], "a program waits for a later one"
            if np.isin(writes[early], uses[late]).any() or np.isin(writes[late], uses[early]).any():
                conflicts += 1
                assert counter == early_counter
                assert places[early] < count
            if counter == early_counter and places[late] >= early_count:
                assert count >= early_count, "a later program could stand in for an awaited one"
        assert conflicts > len(programs)
