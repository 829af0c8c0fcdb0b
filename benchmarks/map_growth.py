"""Prints how the time and the memory of a map grow with ten times the rows.

The larger table holds MNIST's images and nine copies of each that are moved by a pixel or two.

Usage: MLFAST_DATA=FOLDER python -m benchmarks.map_growth
"""

import functools
import itertools
import os
from concurrent.futures import ProcessPoolExecutor

import torch
from torchvision.datasets import MNIST

import mlfast
from benchmarks.slow_race import measure

_SHIFTS = [*itertools.product((0, 1, -1), repeat=2), (0, 2)]


def scores():
    images = MNIST(os.environ["MLFAST_DATA"]).data
    pca = mlfast.PCA(50).fit(images.flatten(1))
    return torch.cat([pca.transform(images.roll(s, (1, 2)).flatten(1)) for s in _SHIFTS]).numpy()


def costs(kind, x):
    """Seconds and MiB. In a new process, no memory is left over from another fit."""
    kind().fit(x[:200])
    mlfast.UMAP(n_epochs=1).fit(x[:13_000])  # which loads the search of large tables
    _, seconds, memory = measure(functools.partial(kind().fit, x))
    return seconds, memory / 2**20


def main():
    x = scores()
    print(f"| Map | {len(x) // 10:,} rows | {len(x):,} rows | Growth of time | Growth of memory |")
    print("| --- | ---: | ---: | ---: | ---: |")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for kind in (mlfast.UMAP, mlfast.TSNE):
            small, large = pool.map(costs, (kind, kind), (x[: len(x) // 10], x))
            cells = [f"{seconds:.1f} s, {memory:,.0f} MiB" for seconds, memory in (small, large)]
            cells += [f"{after / before:.1f}×" for before, after in zip(small, large, strict=True)]
            print(f"| `{kind.__name__}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
