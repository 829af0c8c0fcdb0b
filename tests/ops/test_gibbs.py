import itertools
import math
from unittest import mock

import pytest
import torch
from scipy.stats import chi2_contingency, chisquare, kstest, norm

from mlfast import ops
from mlfast.kernels.cpu.rbm import gibbs as kernel
from tests.accuracy import assert_identical
from tests.backends import on_backend, thread_count

CHAINS = 20_000
SIGNIFICANCE = 1e-4


def model(n_visible=4, n_hidden=3):
    return (
        0.7 * torch.randn(n_visible, n_hidden),
        0.5 * torch.randn(n_visible),
        torch.randn(n_hidden),
    )


def state_numbers(states):
    return (states @ 2.0 ** torch.arange(states.shape[1] - 1, -1, -1)).long()


def fit_to_exact_distribution(samples, weight, visible_bias, hidden_bias):
    """The p-value of samples of (visible, hidden) under the model's joint distribution."""
    states = torch.tensor(list(itertools.product((0.0, 1.0), repeat=sum(weight.shape))))
    v, h = states.split(list(weight.shape), 1)
    exact = (v @ visible_bias + h @ hidden_bias + (v @ weight * h).sum(1)).double().softmax(0)
    counts = state_numbers(torch.cat(samples, 1)).bincount(minlength=len(states))
    return chisquare(counts, exact * counts.sum()).pvalue


def test_samples_follow_the_exact_distribution_and_biased_ones_do_not(backend):
    weight, visible_bias, hidden_bias = parameters = model(3, 3)
    start = torch.zeros(CHAINS, 3)
    assert fit_to_exact_distribution(ops.gibbs(start, *parameters, 30), *parameters) > SIGNIFICANCE
    biased = ops.gibbs(start, weight, visible_bias + 0.1, hidden_bias, 30)
    assert fit_to_exact_distribution(biased, *parameters) < SIGNIFICANCE


def test_units_chains_layers_and_steps_are_independent(backend):
    fair_coins = torch.zeros(CHAINS, 130), torch.zeros(130, 130), torch.zeros(130), torch.zeros(130)
    v, h = ops.gibbs(*fair_coins, generator=torch.Generator().manual_seed(3))
    later, _ = ops.gibbs(*fair_coins, steps=2, generator=torch.Generator().manual_seed(3))
    neighbours = [v.roll(1, 0), v.roll(64, 0), v.roll(1, 1), v.roll(16, 1), v.roll(64, 1), h, later]
    for other in neighbours:
        assert (
            chi2_contingency((2 * v + other).long().flatten().bincount().view(2, 2)).pvalue
            > SIGNIFICANCE
        )


def test_rare_and_impossible_units(backend):
    bias = torch.tensor([-math.inf, -1000, -7, 7, 1000, math.inf]).repeat(20)
    _, hidden = ops.gibbs(torch.zeros(CHAINS, 1), torch.zeros(1, 120), torch.zeros(1), bias)
    rates = hidden.view(-1, 6).double().mean(0)
    assert rates[[0, 1, 4, 5]].tolist() == [0, 0, 1, 1]
    torch.testing.assert_close(
        torch.stack((rates[2], 1 - rates[3])), bias[[2, 2]].double().sigmoid(), rtol=0.25, atol=0
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_reseeding_repeats_a_pair_of_different_samples(compiled):
    sample = torch.compile(ops.gibbs, fullgraph=True) if compiled else ops.gibbs
    arguments = torch.zeros(50, 4), *model()

    def pair():
        torch.manual_seed(5)
        return sample(*arguments)[0], sample(*arguments)[0]

    first, second = pair()
    assert not torch.equal(first, second)
    assert_identical(pair(), (first, second))


def test_generator_leaves_the_global_state_alone():
    arguments, state = (torch.zeros(5, 4), *model()), torch.get_rng_state()
    ops.gibbs(*arguments, generator=torch.Generator())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.kernel
def test_long_run_returns_to_python_without_changing_the_chain():
    arguments = torch.rand(70, 100), *model(100, 70), 2 * kernel.REFRESH_STEPS + 5
    expected = ops.gibbs(*arguments, generator=torch.Generator())
    with (
        thread_count(5),
        mock.patch.object(kernel, "BETWEEN_SIGNALS", 1),
        on_backend("numba") as names,
    ):
        assert_identical(ops.gibbs(*arguments, generator=torch.Generator()), expected)
    assert names.count("_run_chains") == 3


@pytest.mark.parametrize("kind", [torch.bool, torch.uint8, torch.int64, torch.float64], ids=str)
def test_start_of_any_dtype(kind):
    start, parameters = (torch.rand(9, 4) < 0.5).float(), model()
    expected = ops.gibbs(start, *parameters, generator=torch.Generator())
    assert_identical(ops.gibbs(start.to(kind), *parameters, generator=torch.Generator()), expected)


@pytest.mark.parametrize("value", [255, -1, math.nan])
def test_values_outside_the_unit_interval(value):
    with pytest.raises(ValueError, match=r"visible must lie in \[0, 1\].*scale.*gaussian"):
        ops.gibbs(torch.full((2, 4), value), *model())


@pytest.mark.parametrize("index", range(3))
def test_nan_parameter_is_refused(index):
    parameters = model()
    parameters[index][1] = math.nan
    with pytest.raises(ValueError, match="weight must be finite, and the biases"):
        ops.gibbs(torch.zeros(2, 4), *parameters)


def test_tempered_chains_follow_their_own_distributions(backend):
    parameters, betas = model(3, 3), torch.tensor([0.0, 0.4, 1.3])
    samples = ops.gibbs(torch.zeros(CHAINS, 3, 3), *parameters, 30, beta=betas.expand(CHAINS, 3))
    for index, beta in enumerate(betas):
        own = [layer[:, index] for layer in samples]
        assert fit_to_exact_distribution(own, *(beta * p for p in parameters)) > SIGNIFICANCE


def test_clamped_units_keep_their_values_and_condition_the_rest(backend):
    weight, visible_bias, hidden_bias = model(5, 3)
    start, clamp = torch.tensor([0.3, 1, 0, 0, 0]).expand(CHAINS, 5), torch.arange(5) < 2
    visible, hidden = ops.gibbs(start, weight, visible_bias, hidden_bias, 30, clamp=clamp)
    assert_identical(visible[:, :2], start[:, :2])
    conditional = weight[2:], visible_bias[2:], hidden_bias + start[0, :2] @ weight[:2]
    assert fit_to_exact_distribution((visible[:, 2:], hidden), *conditional) > SIGNIFICANCE


def test_potts_samples_follow_the_exact_distribution_and_biased_ones_do_not(backend):
    weight, visible_bias, hidden_bias = model(6, 2)
    states = torch.eye(3)[torch.cartesian_prod(torch.arange(3), torch.arange(3))].flatten(1)
    exact = (-ops.free_energy(states, weight, visible_bias, hidden_bias)).double().softmax(0)

    def fit(bias):
        visible, _ = ops.gibbs(
            states[:1].expand(CHAINS, 6), weight, bias, hidden_bias, 30, units="potts", n_states=3
        )
        return chisquare((visible[:, None] == states).all(2).sum(0), exact * CHAINS).pvalue

    assert fit(visible_bias) > SIGNIFICANCE > fit(visible_bias + 0.2 * states[0])


def test_gaussian_samples_follow_the_exact_distribution_and_biased_ones_do_not(backend):
    weight, visible_bias, hidden_bias = model(20, 2)
    weight, beta = weight / 3, 0.7
    states = torch.cartesian_prod(torch.arange(2.0), torch.arange(2.0))
    inputs = states @ weight.T
    exact = (
        (beta * (states @ hidden_bias + ((visible_bias + inputs / 2) * inputs).sum(1)))
        .double()
        .softmax(0)
    )

    def fit(bias):
        visible, hidden = ops.gibbs(
            torch.zeros(CHAINS, 20), weight, bias, hidden_bias, 30, units="gaussian", beta=beta
        )
        noise = (visible - visible_bias - hidden @ weight.T) * math.sqrt(beta)
        assert (noise.T.corrcoef() - torch.eye(20)).abs().max() < 5 / math.sqrt(CHAINS)
        mixture = chisquare(state_numbers(hidden).bincount(minlength=4), exact * CHAINS).pvalue
        return min(mixture, kstest(noise.flatten(), norm.cdf).pvalue)

    assert fit(visible_bias) > SIGNIFICANCE > fit(visible_bias + 0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"units": "relu"}, "units must be one of"),
        ({"units": "potts", "n_states": 3}, "n_states must divide"),
        ({"units": "potts", "n_states": 4}, "one-hot"),
        ({"units": "potts", "n_states": 2, "clamp": torch.arange(4) < 1}, "wholly or not at all"),
        ({"n_states": 2}, "n_states must be None"),
        ({"clamp": torch.ones(4)}, "clamp must be a boolean mask"),
        ({"beta": torch.ones(3)}, "beta must be a number or have shape"),
        ({"beta": -1.0}, "not negative"),
        ({"beta": 0, "units": "gaussian"}, "nor 0 for Gaussian"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ops.gibbs(torch.tensor([1.0, 0, 0, 1]).expand(2, 4), *model(), **options)
