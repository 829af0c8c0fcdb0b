"""Turns the results of races into Markdown tables, and a list of the targets that they miss."""

import statistics

from benchmarks.race import BFLOAT16, OURS

_COLUMNS = {
    "Work": "---",
    "mlfast": "---:",
    "Fastest peer": "---",
    "Speed-up": "---:",
    "Against bfloat16": "---:",
    "Of peak": "---:",
    "Memory, ours / peer's": "---:",
    "Quality, ours / peer's": "---",
}


def results_of(run):
    """The races of pytest-benchmark's `run`, but for those that were interrupted."""
    return [race["extra_info"] for race in run["benchmarks"] if race["extra_info"]]


def _duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _ratio(results, peer=None):
    """The geometric mean of our speed-ups over this peer, or over each one's fastest."""
    times = [(r["seconds"].get(peer or r["peer"]), r["seconds"][OURS]) for r in results]
    return statistics.geometric_mean(a / b for a, b in times) if times[0][0] else None


def _speed_ups(results):
    ratios = _ratio(results), _ratio(results, BFLOAT16)
    return [f"{ratio:.2f}×" + " **loss**" * (ratio < 1) if ratio else "" for ratio in ratios]


def _means(results):
    """The name, members and target of each geometric mean."""
    for name, target in dict.fromkeys(tuple(r["mean"]) for r in results if r["mean"]):
        yield f"{name}, geometric mean", [r for r in results if r["mean"] == [name, target]], target


def _row(result, peak):
    ours, peer = result["seconds"][OURS], result["peer"]
    return (
        result["work"],
        _duration(ours),
        f"{_duration(result['seconds'][peer])}, {peer}",
        *_speed_ups([result]),
        f"{result['flops'] / ours / peak:.0%}" if result["flops"] else "",
        " / ".join(f"{max(result['memory'][name], 0) / 2**20:.0f}" for name in (OURS, peer))
        + " MiB",
        result.get("quality") or "",
    )


def _table(results, peak):
    rows = [_row(result, peak) for result in results]
    rows += [
        (name, "", "", *_speed_ups(members), "", "", "") for name, members, _ in _means(results)
    ]
    columns = zip(_COLUMNS, _COLUMNS.values(), *rows, strict=True)
    filled = [column for column in columns if any(column[2:])]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*filled, strict=True))


def tables(results, peak=None):
    """Each table, by name. `peak` is the machine's, in FLOP/s."""
    names = dict.fromkeys(result["table"] for result in results)
    return {name: _table([r for r in results if r["table"] == name], peak) for name in names}


def missed_targets(results):
    """A line for each race or mean that falls short of the target in its source."""
    singles = [(result["work"], [result], result["target"]) for result in results]
    return [
        f"{name}: {_ratio(members):.2f}×, below its target of {target:g}×"
        for name, members, target in (*singles, *_means(results))
        if target and _ratio(members) < target
    ]
