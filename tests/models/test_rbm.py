import copy
import itertools
import math
from unittest import mock

import pytest
import torch
from scipy.stats import chisquare

import mlfast
from mlfast import EarlyStopping
from mlfast.models import MLP, RBM, pretrain
from mlfast.models.rbm import likelihood
from mlfast.models.rbm.chains import make_chains
from mlfast.ops.rbm.ascent import Ascent
from mlfast.ops.rbm.units import BERNOULLI
from tests.accuracy import assert_identical, assert_near
from tests.backends import on_backend, thread_count

STRIPES = torch.eye(3).repeat_interleave(4, 1).repeat(40, 1)
UNITS = {
    "bernoulli": {},
    "gaussian": {"units": "gaussian"},
    "potts": {"units": "potts", "n_states": 3},
}


def random_rbm(n_visible, n_hidden, kind="bernoulli", spread=0.5):
    rbm = RBM(n_visible, n_hidden, **UNITS[kind]).double()
    for parameter in rbm.parameters():
        parameter.data.normal_(0, spread)
    return rbm


def binary_states(count):
    return torch.tensor(list(itertools.product((0.0, 1.0), repeat=count)), dtype=torch.float64)


def visible_states(kind):
    """All states of 6 discrete units."""
    states = binary_states(6)
    return states if kind == "bernoulli" else states[(states.view(-1, 2, 3).sum(2) == 1).all(1)]


@pytest.mark.parametrize("n_hidden", [2, 8])
@pytest.mark.parametrize("kind", ["bernoulli", "potts"])
def test_probabilities_sum_to_one(kind, n_hidden):
    rbm, states = random_rbm(6, n_hidden, kind), visible_states(kind)
    assert rbm.log_likelihood(states).exp().sum() == pytest.approx(1)
    joint = -rbm.energy(states[:, None], binary_states(n_hidden))
    assert_near(-rbm.free_energy(states), joint.logsumexp(1))
    assert_near(rbm.sample_hidden(states)[0], joint.softmax(1) @ binary_states(n_hidden))
    assert_near(rbm.sample_visible(binary_states(n_hidden))[0], joint.softmax(0).T @ states)


def test_gaussian_density_integrates_to_one():
    axis = torch.linspace(-12, 12, 241, dtype=torch.float64)
    density = random_rbm(2, 3, "gaussian").log_likelihood(torch.cartesian_prod(axis, axis)).exp()
    assert density.sum() * 0.1**2 == pytest.approx(1)


@pytest.mark.parametrize("kind", UNITS)
def test_conditional_samples_have_the_conditional_means(kind):
    means, samples = random_rbm(6, 2, kind).sample_visible(torch.ones(40_000, 2))
    torch.testing.assert_close(samples.mean(0), means[0], atol=0.02, rtol=0)


def test_zero_parameters():
    rbm = random_rbm(12, 5, spread=0)
    for value in (rbm.log_likelihood(STRIPES), rbm.pseudo_likelihood(STRIPES)):
        assert_near(value, torch.full((120,), -12 * math.log(2), dtype=torch.float64))


@pytest.mark.parametrize(("kind", "group"), [("bernoulli", 1), ("potts", 3)])
def test_pseudo_likelihood_by_enumeration(kind, group):
    rbm, states = random_rbm(6, 4, kind), visible_states(kind)
    log_p, expected = -rbm.free_energy(states), 0
    for first in range(0, 6, group):
        others = torch.cat((states[:, :first], states[:, first + group :]), 1)
        expected += log_p - log_p.where((others[:, None] == others).all(2), -math.inf).logsumexp(1)
    assert_near(rbm.pseudo_likelihood(states), expected)


def annealed(rbm, data=None, **settings):
    with mock.patch.object(likelihood, "MOST_STATES", 0):
        return rbm.log_partition(data, **settings)


def rugged_rbm(n_visible, n_hidden, kind, spread):
    """It has many modes of like mass, between which no Gibbs chain moves."""
    rbm = random_rbm(n_visible, n_hidden, kind, spread)
    rbm.visible_bias.data = -rbm.weight.detach().sum(1) / 2
    rbm.hidden_bias.data.normal_(0, 0.3)
    if kind == "bernoulli":
        rbm.hidden_bias.data -= rbm.weight.detach().sum(0) / 2
    return rbm


def side_by_side(parts, kind):
    """One RBM of independent parts, and its exact ln Z."""
    weights, visible, hidden = zip(*(part.parameters() for part in parts), strict=True)
    tensors = torch.block_diag(*weights), torch.cat(visible), torch.cat(hidden)
    rbm = random_rbm(*tensors[0].shape, kind)
    rbm.load_state_dict(dict(zip(rbm.state_dict(), tensors, strict=True)))
    return rbm, sum(part.log_partition().value for part in parts)


@pytest.mark.parametrize("kind", UNITS)
def test_annealing_agrees_with_the_exact_partition_function(kind):
    rbm = random_rbm(30, 8, kind, spread=0.4)
    value, error = annealed(rbm, rbm.sample(100, 20), runs=200, temperatures=300)
    assert 0 < error < 0.1
    assert value == pytest.approx(rbm.log_partition().value, abs=4 * error)


@pytest.mark.parametrize("kind", UNITS)
def test_annealing_weighs_modes_that_chains_do_not_leave(kind):
    rbm = rugged_rbm(60, 10, kind, spread=3)
    value, error = annealed(rbm, temperatures=300)
    assert error < 0.3
    assert value == pytest.approx(rbm.log_partition().value, abs=3 * error + 1e-6)


@pytest.mark.parametrize("lead", [0, 40])
def test_annealing_finds_a_mode_that_gains_its_mass_late(lead):
    """With all hidden units off the visible ones are free, and with all on they are all on."""
    rbm = random_rbm(200, 8, spread=0)
    rbm.weight.data.fill_(1)
    rbm.hidden_bias.data.fill_((lead - 200 * math.log((1 + math.exp(8)) / 2)) / 8)
    value, error = annealed(rbm, torch.rand(50, 200) < 0.5, temperatures=300)
    assert value == pytest.approx(rbm.log_partition().value, abs=0.2)
    assert error < 0.5


@pytest.mark.parametrize("temperatures", [10, 200])
@pytest.mark.parametrize("kind", UNITS)
def test_the_error_covers_a_schedule_too_short_for_countless_modes(kind, temperatures):
    rbm, exact = side_by_side([rugged_rbm(15, 4, kind, spread=1.5) for _ in range(12)], kind)
    value, error = rbm.log_partition(temperatures=temperatures)
    assert value == pytest.approx(exact, abs=3 * error)


@pytest.mark.parametrize("kind", UNITS)
def test_no_estimate_is_below_the_mass_of_the_likeliest_state(kind):
    rbm = random_rbm(30, 6, kind, spread=4)
    likeliest = rbm._in_float64().log_unnormalized_hidden(binary_states(6)).max()
    for _ in range(3):
        assert annealed(rbm, runs=2, temperatures=1).value >= likeliest - 1e-9


def test_a_generator_governs_annealing():
    rbm, state = random_rbm(30, 30), torch.get_rng_state()
    first, again, other = (
        rbm.log_partition(rows, temperatures=5, generator=torch.Generator().manual_seed(seed))
        for rows, seed in ((None, 0), (torch.empty(0, 30), 0), (None, 1))
    )
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), state)


def slopes(rbm, data, weights, chains):
    gap = weights.mean() * rbm.free_energy(chains).mean() - (weights * rbm.free_energy(data)).mean()
    return torch.autograd.grad(gap, list(rbm.parameters()))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("n_visible", "n_hidden", "rows"), [(12, 200, 7), (150, 70, 80)])
@pytest.mark.parametrize("kind", UNITS)
def test_updates_are_sgd_on_the_free_energy_gap(kind, n_visible, n_hidden, rows, weighted, backend):
    rbm = random_rbm(n_visible, n_hidden, kind, spread=0.1)
    ours = tuple(parameter.detach().clone() for parameter in rbm.parameters())
    ascent = Ascent(ours, rbm._units, momentum=0.5, weight_decay=0.1)
    groups = [
        {"params": [rbm.weight], "weight_decay": 0.1},
        {"params": [rbm.visible_bias, rbm.hidden_bias]},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.05, momentum=0.5)
    for _ in range(3):
        data, chains = rbm.reconstruct(rbm.sample(rows, 1)), rbm.sample(3, 1)
        weights = torch.rand(rows).double() if weighted else torch.ones(rows).double()
        ascent.run(data, weights if weighted else None, torch.arange(rows), [rows], chains, 0, 0.05)
        for parameter, slope in zip(
            rbm.parameters(), slopes(rbm, data, weights, chains), strict=True
        ):
            parameter.grad = -slope
        optimizer.step()
    assert_near(ours, rbm.parameters())


def fitted(start, data, **settings):
    torch.manual_seed(1)
    rbm = copy.deepcopy(start)
    rbm.fit(data, epochs=2, progress=False, **settings)
    return rbm.state_dict()


@pytest.mark.kernel
@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 70},
        {"batch_size": 7, "steps": 18, "momentum": 0.5, "sample_weight": torch.arange(150)},
        {"batch_size": 40, "method": "pcd", "chains": 3, "steps": 2, "weight_decay": 0.1},
        {"batch_size": 9, "method": "pcd", "chains": 131, "sample_weight": torch.arange(150)},
        {"batch_size": 50, "method": "pt", "temperatures": 2},
    ],
)
@pytest.mark.parametrize("kind", UNITS)
def test_whole_epochs_in_the_kernel_are_the_references_at_any_thread_count(kind, settings):
    start = random_rbm(75, 67, kind, spread=0.1)
    data = start.reconstruct(start.sample(150, 1))
    with on_backend("reference"):
        expected = fitted(start, data, **settings)
    with on_backend("numba") as kernels:
        with thread_count(1):
            alone = fitted(start, data, **settings)
        with thread_count(3):
            assert_identical(fitted(start, data, **settings), alone)
    assert "_train" in kernels
    assert_near(alone.values(), expected.values())


@pytest.mark.parametrize(
    "settings",
    [{"momentum": 0.5}, {"method": "pcd"}, {"method": "pt", "temperatures": 3, "centered": True}],
)
def test_resumes_exactly_with_its_chains(settings, tmp_path):
    start, settings = RBM(12, 5), settings | {"batch_size": 16}
    expected = fitted(start, STRIPES, **settings)
    torch.manual_seed(1)
    settings["checkpoint"] = tmp_path / "run"
    start.fit(STRIPES, epochs=1, progress=False, **settings)
    torch.manual_seed(2)
    resumed = RBM(12, 5)
    assert resumed.fit(STRIPES, epochs=2, progress=False, **settings).epochs == 2
    assert_identical(resumed.state_dict(), expected)


def test_a_callback_may_replace_the_weights():
    rbm = RBM(12, 8)

    def clip(_):
        rbm.weight.data = rbm.weight.data.clamp(-5, 5)

    rbm.fit(STRIPES, epochs=30, batch_size=20, lr=0.3, callbacks=[clip], progress=False)
    assert rbm.log_likelihood(STRIPES).mean() > -3.5


def test_learns_from_a_data_loader():
    rbm = RBM(12, 8)
    loader = torch.utils.data.DataLoader([(row.view(3, 4), 0) for row in STRIPES], 20, True)
    rbm.fit(loader, epochs=30, lr=0.3, method="pcd", progress=False)
    assert rbm.log_likelihood(STRIPES).mean() > -3.5


def test_stacked_rbms_become_the_hidden_layers():
    mlp = MLP(12, (8, 5), 3, activation="sigmoid")
    output = copy.deepcopy(mlp.layers[-1].state_dict())
    lower, upper = pretrain(mlp, STRIPES.bool(), epochs=30, batch_size=20, lr=0.3, progress=False)
    assert_near(mlp.layers[:-1](STRIPES), upper.transform(lower.transform(STRIPES)))
    assert_identical(mlp.layers[-1].state_dict(), output)
    mlp.layers[:-1].requires_grad_(False)
    trainer = mlfast.Trainer(mlp, lr=0.1, progress=False)
    assert trainer.fit((STRIPES, torch.arange(120) % 3))["accuracy"][-1] == 1
    with pytest.raises(ValueError, match="activation='sigmoid'"):
        pretrain(MLP(12, 4, 3), STRIPES)


def test_centred_gradient_does_not_depend_on_which_value_is_called_on():
    rbm, (data, chains) = random_rbm(6, 4), (torch.rand(2, 9, 6) < 0.3).double()

    def flipped(weight, visible_bias, hidden_bias):
        return -weight, -visible_bias, hidden_bias + weight.sum(0)

    plain = tuple(parameter.detach() for parameter in rbm.parameters())
    mirrored = flipped(*plain)
    rows = torch.arange(9)
    Ascent(plain, BERNOULLI, centered=True).run(data, None, rows, [9], chains, 0, 0.1)
    Ascent(mirrored, BERNOULLI, centered=True).run(1 - data, None, rows, [9], 1 - chains, 0, 0.1)
    assert_near(mirrored, flipped(*plain))


def test_tempering_crosses_between_modes_and_keeps_the_distribution():
    rbm = random_rbm(4, 2, spread=0)
    rbm.load_state_dict(
        {
            "weight": torch.full((4, 2), 4.0),
            "visible_bias": torch.full((4,), -4.0),
            "hidden_bias": torch.full((2,), -7.8),
        }
    )
    ascent = Ascent(tuple(p.detach() for p in rbm.parameters()), BERNOULLI)
    chains, states = make_chains("pt", 1, 4000, 1, 5, processes=1), binary_states(4)
    chains.start(states, torch.arange(1))
    for _ in range(100):
        samples = chains.temper(ascent)
    exact = states.sum(1).long().bincount(rbm.log_likelihood(states).exp())
    assert chisquare(samples.sum(1).long().bincount(), 4000 * exact).pvalue > 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"steps": 3, "momentum": 0.5, "weight_decay": 1e-4},
        {"method": "pcd", "chains": 30, "lr": lambda epoch: 0.3 * (1 - epoch / 30)},
        {"method": "pt", "temperatures": 4, "centered": True},
    ],
    ids=["cd", "momentum", "pcd", "pt"],
)
def test_learns_the_data(settings):
    rbm = RBM(12, 8)
    history = rbm.fit(
        STRIPES, **{"epochs": 30, "batch_size": 20, "lr": 0.3} | settings, progress=False
    )
    assert history["reconstruction_error"][-1] < history["reconstruction_error"][0] / 2
    assert rbm.log_likelihood(STRIPES).mean() > -3.5  # from -8.3; the best possible is -1.1
    assert_identical(rbm.reconstruct(STRIPES).round(), STRIPES)


@pytest.mark.parametrize("kind", ["gaussian", "potts"])
def test_other_units_learn_with_the_defaults(kind):
    labels = torch.randint(3, (2000, 1)).expand(-1, 4)
    data = torch.eye(3)[labels].flatten(1)
    data = data if kind == "potts" else 4 * data + torch.randn_like(data)
    rbm = RBM(12, 6, **UNITS[kind])
    before = rbm.log_likelihood(data).mean()
    rbm.fit(data, epochs=30, progress=False)
    assert rbm.log_likelihood(data).mean() > before + 2


@pytest.mark.parametrize("method", ["cd", "pcd"])
def test_rows_of_weight_zero_are_not_learnt(method):
    rbm = RBM(12, 8)
    rbm.fit(
        STRIPES,
        epochs=20,
        batch_size=20,
        lr=0.2,
        method=method,
        sample_weight=STRIPES[:, 0] == 0,
        progress=False,
    )
    ignored, *learnt = rbm.log_likelihood(STRIPES[:3])
    assert ignored < min(learnt) - 5


def test_ragged_batches_of_boolean_images_with_early_stopping():
    images = STRIPES[:23].view(23, 3, 4).bool().numpy()
    stopping = EarlyStopping(2)
    history = RBM(12, 4).fit(
        images, batch_size=10, method="pcd", early_stopping=stopping, progress=False
    )
    assert history.best_epoch is not None


def test_divergence_is_an_error():
    with pytest.raises(FloatingPointError, match="lower lr"):
        RBM(12, 4, units="gaussian").fit(STRIPES, epochs=50, batch_size=10, lr=50, progress=False)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (torch.cat((STRIPES, 255 * STRIPES[:1])), {}, "scale it.*gaussian"),
        (STRIPES[:, 1:], {}, r"\(\.\.\., 12\)"),
        (STRIPES * math.nan, {}, "NaN"),
        (STRIPES, {"sample_weight": -STRIPES[:, 0]}, "sample_weight must be"),
        (STRIPES, {"method": "gibbs"}, "method must be"),
        (STRIPES, {"chains": 5}, "chains must be None"),
        (STRIPES, {"lr": lambda epoch: 0.1 - epoch}, "lr must be"),
    ],
)
def test_bad_input_is_refused_before_any_parameter_changes(data, settings, message):
    rbm = RBM(12, 4)
    before = copy.deepcopy(rbm.state_dict())
    with pytest.raises(ValueError, match=message):
        rbm.fit(data, batch_size=2, progress=False, **settings)
    assert_identical(rbm.state_dict(), before)
