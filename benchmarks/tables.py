"""Turns the results of races into Markdown tables."""

import statistics

from benchmarks.race import OURS

_HEADER = """\
| Work | mlfast | Fastest peer | Speed-up | Target | Of peak | Memory, ours / peer's |
| --- | ---: | --- | ---: | ---: | ---: | ---: |"""


def _duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _ratio(result):
    return result["seconds"][result["peer"]] / result["seconds"][OURS]


def _verdict(ratio, target):
    goal = f"{target:g}×" + " **missed**" * (ratio < target) if target else ""
    return f"{ratio:.2f}×" + " **loss**" * (ratio < 1), goal


def _mean_rows(results):
    for name, target in dict.fromkeys(
        tuple(result["mean"]) for result in results if result["mean"]
    ):
        ratio = statistics.geometric_mean(_ratio(r) for r in results if r["mean"] == [name, target])
        yield f"| {name}, geometric mean | | | {' | '.join(_verdict(ratio, target))} | | |"


def _row(result, peak):
    ours, peer = result["seconds"][OURS], result["peer"]
    cells = (
        result["work"],
        _duration(ours),
        f"{_duration(result['seconds'][peer])}, {peer}",
        *_verdict(_ratio(result), result["target"]),
        f"{result['flops'] / ours / peak:.0%}" if result["flops"] else "",
        " / ".join(f"{max(result['memory'][name], 0) / 2**20:.0f}" for name in (OURS, peer))
        + " MiB",
    )
    return f"| {' | '.join(cells)} |"


def tables(run, peak=None):
    """Each table of pytest-benchmark's `run`, by name. `peak` is the machine's, in FLOP/s."""
    by_table = {}
    for result in (benchmark["extra_info"] for benchmark in run["benchmarks"]):
        if result:  # else the race was interrupted
            by_table.setdefault(result["table"], []).append(result)
    return {
        name: "\n".join([_HEADER, *(_row(r, peak) for r in results), *_mean_rows(results)])
        for name, results in by_table.items()
    }
