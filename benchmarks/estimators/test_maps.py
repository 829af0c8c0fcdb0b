"""The peers get all threads and no seed, and scikit-learn takes as many steps as the others."""

import functools
import pickle
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.checks import divergence, map_quality
from benchmarks.race import OURS
from benchmarks.slow_race import slow_race

#: For each contender: a statement that imports it, and an expression that maps `x`.
UMAPS = {
    OURS: ("from mlfast import UMAP", "UMAP().fit_transform(x)"),
    "umap-learn": ("from umap import UMAP", "UMAP(n_jobs=-1).fit_transform(x)"),
}
TSNES = {
    OURS: ("from mlfast import TSNE", "TSNE().fit_transform(x)"),
    "openTSNE": ("from openTSNE import TSNE", "TSNE(n_jobs=-1).fit(x)"),
    "scikit-learn": (
        "from sklearn.manifold import TSNE",
        "TSNE(max_iter=750, n_jobs=-1).fit_transform(x)",
    ),
}
_PROGRAM = """
import pickle, sys, time, numpy
x = pickle.load(sys.stdin.buffer)
{}
start = time.perf_counter()
points = numpy.array({})
pickle.dump((points, time.perf_counter() - start), sys.stdout.buffer)
"""


def in_this_process(source, x):
    names = {"x": x}
    exec(source[0], names)
    return np.array(eval(source[1], names))


def in_a_new_process(source, x):
    """Also returns the seconds after the imports."""
    command = [sys.executable, "-c", _PROGRAM.format(*source)]
    return pickle.loads(subprocess.check_output(command, input=pickle.dumps(x)))


def judge(x, labels, is_tsne, ours, theirs):
    """Ours must have 97% of the peer's recall and purity, and at most 102% of its divergence."""
    (recall, purity), peer = (map_quality(x, points, labels) for points in (ours, theirs))
    report = f"recall {recall:.3f} / {peer[0]:.3f}, purity {purity:.3f} / {peer[1]:.3f}"
    assert min(recall / peer[0], purity / peer[1]) >= 0.97, report
    if is_tsne:
        own, other = divergence(x, ours), divergence(x, theirs)
        report += f", KL {own:.3f} / {other:.3f}"
        assert own <= 1.02 * other, report
    return report


@pytest.mark.parametrize(
    ("kind", "rows", "sources"),
    [
        ("UMAP", 60_000, UMAPS),
        ("t-SNE", 60_000, {name: TSNES[name] for name in (OURS, "openTSNE")}),
        ("t-SNE", 10_000, TSNES),
    ],
    ids=["umap", "tsne", "tsne-10000"],
)
def test_map(benchmark, mnist, mnist_scores, kind, rows, sources):
    x, labels = mnist_scores[:rows], mnist[1][:rows].numpy()
    for name, source in sources.items():  # on enough rows to compile the same code
        in_this_process(source, x[: {OURS: 13_000, "umap-learn": 4100}.get(name, 200)])
    contenders = {name: functools.partial(in_this_process, s, x) for name, s in sources.items()}
    check = functools.partial(judge, x, labels, kind == "t-SNE")
    slow_race(benchmark, "maps", f"{kind}, {rows:,} rows", contenders, check, target=5)


@pytest.mark.parametrize(
    ("kind", "sources"), [("UMAP", UMAPS), ("t-SNE", TSNES)], ids=["umap", "tsne"]
)
def test_map_in_a_new_process(benchmark, mnist, mnist_scores, kind, sources):
    x, labels = mnist_scores[:2000], mnist[1][:2000].numpy()
    for name, source in sources.items():  # which fills the caches on disk
        in_a_new_process(source, x if name == OURS else x[:200])

    def check(ours, theirs):
        report = judge(x, labels, kind == "t-SNE", ours[0], theirs[0])
        return f"{report}; without imports, {ours[1]:.2f} s / {theirs[1]:.1f} s"

    contenders = {name: functools.partial(in_a_new_process, s, x) for name, s in sources.items()}
    work = f"{kind}, 2,000 rows, a whole new process"
    slow_race(benchmark, "maps", work, contenders, check, target=3)
