"""Writes pytest-benchmark's results into docs/benchmarks.md, and draws the chart from that page.

It also prints the targets that the run has missed.

Usage: python -m benchmarks.report RESULTS.json DOCS_FOLDER
"""

import importlib.metadata
import json
import re
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks.roofline import peak_flops
from benchmarks.tables import missed_targets, results_of, tables
from mlfast.kernels.cpu.target import CPU_NAME, VECTOR_BITS

#: The README's chart: a label for each of some rows.
HEADLINES = {
    "ResNet-18 training step": "fused ResNet-18 training step, batch 8",
    **{
        f"{name} inference, batch {batch}": f"frozen {name}, batch {batch}"
        for name in ("ResNet-18", "ResNet-50", "MobileNetV2")
        for batch in (1, 8)
    },
    **{
        f"11 networks, batch {batch}, mean": f"frozen networks, batch {batch}, geometric mean"
        for batch in (1, 8)
    },
    "training 11 networks, mean": "back end, training, geometric mean",
    "UMAP of MNIST": "UMAP, 60,000 rows",
    "t-SNE of MNIST": "t-SNE, 60,000 rows",
    "eigh, 10,000 matrices of 16×16": "eigh, 10,000 × 16²",
    "PCA of MNIST": "PCA(50).fit, MNIST as float32",
    "Gibbs sampling, 784×256": "gibbs, 784×256, 1,024 chains × 50",
    "training logistic regression": "logistic regression, MNIST, 5 epochs",
    "training an MLP": "MLP 784-128-10, MNIST, 5 epochs",
    "training a CNN": "CNN 32-64-128, MNIST, 10,000 rows",
    "z-scores, against Polars": "z-score scaling, against Polars",
}


def _machine(peak):
    """A line under each table, as tables may be measured apart."""
    return (
        f"*{CPU_NAME}, {torch.get_num_threads()} threads, {VECTOR_BITS}-bit vectors, "
        f"peak {peak / 1e9:.0f} GFLOP/s, torch {importlib.metadata.version('torch')}.*"
    )


def _replace_block(page, name, text):
    block = re.compile(rf"(<!-- {re.escape(name)} -->\n).*?(<!-- end -->)", re.DOTALL)
    if not block.search(page):
        raise SystemExit(f"benchmarks.md has no block <!-- {name} --> ... <!-- end -->")
    return block.sub(lambda match: f"{match[1]}{text}\n{match[2]}", page)


def _speed_ups(page):
    return dict(re.findall(r"^\| ([^|]+) \|[^|]*\|[^|]*\| ([\d.]+)×", page, re.MULTILINE))


def _chart(rows):
    works, ratios = [work for work, _ in rows], [float(ratio) for _, ratio in rows]
    figure = Figure((9, 0.8 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(works, [ratio - 1 for ratio in ratios], left=1)
    axes.bar_label(bars, [f"{ratio:.1f}×" for ratio in ratios], padding=3, fontsize=8)
    axes.set(xscale="log", xlim=(0.5, 2 * max(ratios)), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("speed-up over the fastest peer")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(labelsize=8)
    return figure


def main(results_path, docs):
    run, peak = json.loads(results_path.read_text()), peak_flops()
    path = docs / "benchmarks.md"
    page = path.read_text()
    for name, table in tables(results_of(run), peak).items():
        page = _replace_block(page, name, f"{table}\n\n{_machine(peak)}")
    path.write_text(page)
    headlines = [(label, _speed_ups(page)[work]) for label, work in HEADLINES.items()]
    _chart(headlines).savefig(docs / "headlines.png", dpi=90)
    print(*missed_targets(results_of(run)), sep="\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
