"""Estimates ln Z where it cannot be summed.

Annealing from a broad distribution never reaches a mode that gains its mass late on the way, and
annealing from narrow ones at the modes cannot weigh more modes than it has starts. So both are
tried, and runs return along each path to show what it missed. The two cannot share a mixture, in
which the narrow starts would capture the runs of the broad one.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mlfast import ops
from mlfast.models.rbm.annealing import Path, Runs, Starts, collapsed_sweep, draw
from mlfast.models.rbm.likelihood import LogPartition, Parameters
from mlfast.ops.rbm.gibbs import draw_seed

_SCOUTS = 128  # chains from each kind of origin
_SCOUT_ROUNDS, _SCOUT_STEPS = 4, 250  # a round is so many Gibbs steps, and one collapsed sweep
_PILOT_SPEED, _NARROW_SPEED = 100, 10  # runs that stay in a mode need so many times fewer steps
_BY_WEIGHT, _BY_RANK = 24, 16  # starts at modes; some go by rank, as the pilot's weights are rough
_RETURNING = 4  # for so many runs, one is annealed back
_ERRORS = 3  # by which an estimate may be too high


def estimate_log_partition(
    rbm: Parameters,
    data: Tensor | None,
    runs: int,
    temperatures: int,
    generator: torch.Generator | None,
) -> LogPartition:
    """Anneal `runs` runs along each path. The rows of `data` help to find the modes."""
    seed = int(draw_seed(rbm.weight, generator)[0])
    generator = torch.Generator(rbm.weight.device).manual_seed(seed)

    def path_from(starts: Starts, counts: Tensor, speed: int = 1) -> Path:
        return Path(rbm, starts, counts, math.ceil(temperatures / speed), generator)

    visible, hidden = _scout(rbm, data, generator)
    broad_path = path_from(_broad(rbm, visible), torch.tensor([runs], device=visible.device))
    broad = broad_path.forward()

    found = torch.cat((visible, broad.visible[:_SCOUTS]))
    once_each = found.new_ones(len(found), dtype=torch.int64)
    pilot_path = path_from(_around(rbm, found), once_each, _PILOT_SPEED)
    pilot = pilot_path.forward()
    narrow_path = path_from(_around(rbm, pilot.visible), _allot(pilot, runs), _NARROW_SPEED)
    narrow = narrow_path.forward()

    # Not from the ends of the narrow runs, which could only confirm the choice of their starts.
    origins = _resample(math.ceil(runs / _RETURNING), broad, pilot)
    by_broad = _both_ways(broad.log_weights, broad_path.backward(*origins))
    by_narrow = _both_ways(narrow.log_weights, narrow_path.backward(*origins))
    # If the heavy modes were each found once, there are others, as Good and Turing showed.
    unseen = float(pilot.log_weights.softmax(0)[pilot_path.are_alone()].sum())
    doubt = unseen * max(0, by_broad.value + by_broad.error - by_narrow.value)
    by_narrow = by_narrow._replace(error=math.hypot(by_narrow.error, doubt))

    visited = zip((visible, hidden), broad[:2], pilot[:2], narrow[:2], strict=True)
    bound = _lower_bound(rbm, *map(torch.cat, visited))
    # Annealing errs by missing mass, so the estimate that assures more of it counts.
    value, error = max(by_broad, by_narrow, key=lambda each: each.value - _ERRORS * each.error)
    return LogPartition(max(value, bound), math.hypot(error, max(0, bound - value)))


def _scout(
    rbm: Parameters, data: Tensor | None, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Where chains settle that begin at the biases, at random hidden states, and at the data."""
    weight, visible_bias, hidden_bias, units = rbm
    density = torch.linspace(0, 1, _SCOUTS).to(weight)[:, None].expand(-1, len(hidden_bias))
    hidden = density.bernoulli(generator=generator)
    origins = [
        units.means(visible_bias).expand(_SCOUTS, -1),
        units.means(F.linear(hidden, weight, visible_bias)),
    ]
    if data is not None:  # the likeliest rows, and a spread of the others
        order = torch.cat([rbm.log_unnormalized(rows) for rows in data.split(1024)]).argsort()
        spread = order[:: math.ceil(2 * len(order) / _SCOUTS)]
        origins.append(data[torch.cat((order[-_SCOUTS // 2 :], spread))].double())
    n_states = units.n_states if units.kind == "potts" else None
    visible = torch.cat(origins)
    for _ in range(_SCOUT_ROUNDS):
        _, hidden = ops.gibbs(
            visible,
            *rbm[:3],
            _SCOUT_STEPS,
            units=units.kind,
            n_states=n_states,
            generator=generator,
        )
        fields = F.linear(hidden, weight, visible_bias)
        hidden += collapsed_sweep(units, hidden, weight, hidden_bias, fields, generator)
        visible = draw(units, fields, generator)
    return visible, hidden


def _around(rbm: Parameters, visible: Tensor) -> Starts:
    """The mean fields near each state. Annealing from them stays in that state's mode."""
    weight, visible_bias, hidden_bias, units = rbm
    fields = F.linear(F.linear(visible, weight.T, hidden_bias).sigmoid(), weight, visible_bias)
    return Starts(fields, F.linear(units.means(fields), weight.T, hidden_bias))


def _broad(rbm: Parameters, visible: Tensor) -> Starts:
    """One start with the visible means of all the states' modes, and even odds for hidden units."""
    means = rbm.units.means(_around(rbm, visible).visible).mean(0, keepdim=True)
    return Starts(rbm.units.fields_for(means), torch.zeros_like(rbm.hidden_bias[None]))


def _allot(pilot: Runs, runs: int) -> Tensor:
    """How many of `runs` start at each end of the pilot. Only the heaviest get any."""
    votes = _apportion(pilot.log_weights.softmax(0), _BY_WEIGHT).double()
    votes[pilot.log_weights.topk(_BY_RANK).indices] += 1
    return _apportion(votes / votes.sum(), runs)


def _resample(count: int, *samples: Runs) -> tuple[Tensor, Tensor]:
    """Nearly fair samples of the RBM. They may lie in modes that a path did not reach."""
    visible, hidden, _ = map(torch.cat, zip(*samples, strict=True))
    log_weights = torch.cat([runs.log_weights - math.log(len(runs.visible)) for runs in samples])
    copies = _apportion(log_weights.softmax(0), count)
    return visible.repeat_interleave(copies, 0), hidden.repeat_interleave(copies, 0)


def _apportion(shares: Tensor, total: int) -> Tensor:
    """Whole numbers that add up to `total`, each within 1 of its share."""
    return F.pad((shares.cumsum(0) * total).round().long(), (1, 0)).diff()


def _both_ways(forward: Tensor, backward: Tensor) -> LogPartition:
    """ln Z from log-weights. The error includes how far the two directions disagree."""
    log_mean = float(forward.logsumexp(0)) - math.log(len(forward))
    # Each start has a fixed number of runs, so only the spread between neighbours is chance.
    variance = (forward - log_mean).exp().diff().square().mean() / 2
    value = _acceptance_ratio(forward, backward)
    # Once most backward runs outweigh every forward one, the truth may lie anywhere between them.
    gap = max(0, float(backward.median() - forward.max()))
    standard_error = math.sqrt(variance / len(forward))
    return LogPartition(value, math.hypot(standard_error, value - log_mean, gap))


def _acceptance_ratio(forward: Tensor, backward: Tensor) -> float:
    """Bennett's ln Z: at it, as many forward paths look like backward ones as the reverse."""
    from scipy.optimize import brentq

    odds = math.log(len(backward) / len(forward))

    def excess(log_z: float) -> float:
        look_backward = F.logsigmoid(forward - log_z + odds).logsumexp(0)
        return float(look_backward - F.logsigmoid(log_z - odds - backward).logsumexp(0))

    lowest, highest = map(float, torch.cat((forward, backward)).aminmax())
    return brentq(excess, lowest - 1, highest + 1)


def _lower_bound(rbm: Parameters, visible: Tensor, hidden: Tensor) -> float:
    """ln of the mass of the distinct states of either layer, which Z is certain to include."""
    masses = [rbm.log_unnormalized_hidden(hidden.unique(dim=0))]
    if rbm.units.kind != "gaussian":
        masses.append(rbm.log_unnormalized(visible.unique(dim=0)))
    return max(float(mass.logsumexp(0)) for mass in masses)
