"""Measures the rates of the convolution's cost model, and writes them to its `rates.json`.

It times every algorithm and torch on random layers, on one thread and on all, and fits each one's
rates by non-negative least squares of the relative error. Run it once for each vector width:

    python -m benchmarks.fit_costs
    export MLFAST_VECTOR_BITS=256 ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2
    python -m benchmarks.fit_costs
"""

import argparse
import collections
import json
import random
import statistics
import time
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import nnls

from mlfast.kernels.cpu.conv import choice, passes, staging
from mlfast.kernels.cpu.conv.strips import Source
from mlfast.kernels.cpu.recording import Recording, recording_into
from mlfast.kernels.cpu.target import VECTOR_BITS
from mlfast.kernels.epilogue import RELU, Epilogue, Pool
from mlfast.ops.conv import cost
from mlfast.ops.conv.arguments import read_geometry
from mlfast.ops.conv.cpu import pixels

PRODUCTS = 1 << 19, 1 << 29  # multiply-adds in a layer
MOST_VALUES = 1 << 22
REPEATS = 3
# Larger than L2: in a network, a layer's weights have left it since they were last used.
EVICTED = torch.zeros(1 << 20)


def random_layer(draw):
    """The geometry, and the shapes of the input and the weight."""
    widths = [8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024]
    channels, filters = draw.choice([1, 3, 6, *widths]), draw.choice([3, 10, *widths])
    kernel, groups = (draw.choice([1, 3, 3, 3, 3, 5, 7]),) * 2, 1
    size, stride = (
        (draw.choice([7, 10, 14, 20, 28, 32, 56, 112, 224]),) * 2,
        draw.choice([1, 1, 1, 2]),
    )
    kind = draw.random()
    if kind < 0.25:
        filters = channels = max(channels, 16) // 16 * 16
        groups = channels // draw.choice([1, 1, 1, 4, 8, 16])
    elif kind < 0.4:
        size, kernel = (1, draw.choice([100, 500, 5000])), (1, draw.choice([3, 5, 7, 9, 15]))
    geometry = read_geometry(2, kernel, stride, [side // 2 for side in kernel], 1, groups)
    return (
        geometry,
        (draw.choice([1, 1, 4, 8, 32]), channels, *size),
        (filters, channels // groups, *kernel),
    )


def nanoseconds(run):
    run()
    times = []
    for _ in range(REPEATS):
        EVICTED.add_(1)
        start = time.perf_counter_ns()
        run()
        times.append(time.perf_counter_ns() - start)
    return statistics.median(times)


def our_pass(algorithm, problem, setting, x, weight, out):
    """A recording of one algorithm's pass, ready to call."""
    pool = Pool.MAX if problem.is_max_pooled and algorithm in choice.GRADIENT else Pool.NONE
    out = F.max_pool2d(out, 2) if pool else out
    images, rows, columns, filters = pixels(out).shape
    shape = images * setting.is_masked, rows, columns, filters
    mask = 1 << torch.randint(4 if pool else 1, shape, dtype=torch.uint8)

    def keep(_, pack):
        with recording_into(None):
            return pack(passes.taps_of(weight, problem.groups))

    def run(x, weight, out, mask, d_weight):
        taps, d_taps = (passes.taps_of(w, problem.groups) for w in (weight, d_weight))
        if algorithm in choice.GRADIENT:
            gradient = Source(pixels(out), mask, pool)
            passes.parameter_gradients(problem, pixels(x), gradient, taps, d_taps, None)
        else:
            sink = passes.make_sink(pixels(out), Epilogue(RELU), mask=mask)
            packable = passes.Weight(taps, None if setting.packs_weight else keep)
            passes.convolve(problem, staging.bare_source(pixels(x)), packable, sink)

    tensors = x, weight, out, mask, torch.empty_like(weight)
    with mock.patch.object(choice, "cheapest", return_value=algorithm):
        recording = Recording(run, *tensors)
    return lambda: recording(*tensors)


def torchs_passes(geometry, setting, x, weight, out):
    def forward():
        sums = torch.convolution(x, weight, None, *geometry)
        return sums.relu_() if setting.is_masked else sums

    def backward(wanted):
        d_sums = torch.ops.aten.threshold_backward(out, out, 0) if setting.is_masked else out
        return torch.ops.aten.convolution_backward(d_sums, x, weight, None, *geometry, wanted)

    return {
        cost.TORCH_FORWARD: forward,
        cost.TORCH_INPUT: lambda: backward([True, False, False]),
        cost.TORCH_WEIGHT: lambda: backward([False, True, False]),
    }


def torchs_pooling(out):
    pooled = F.max_pool2d(out := out.detach().requires_grad_(), 2)
    return {
        cost.TORCH_POOL: lambda: F.max_pool2d(out, 2),
        cost.TORCH_UNPOOL: lambda: torch.autograd.grad(pooled, out, pooled, retain_graph=True),
    }


def measure_layer(draw, threads, only):
    """Yields (name, work, time on one thread, time on all)."""
    geometry, input_shape, weight_shape = random_layer(draw)
    problem = geometry.problem(torch.float32, input_shape, weight_shape)
    is_small = problem.inputs + problem.outputs + problem.weights < MOST_VALUES
    if not (is_small and PRODUCTS[0] < problem.pixels * problem.weights < PRODUCTS[1]):
        return
    is_eager = draw.random() < 0.5
    setting = choice.Setting(*(is_eager and draw.random() < 0.5 for _ in range(2)), is_eager)
    problem = problem._replace(is_max_pooled=setting.is_masked and min(problem.out_size) > 1)
    layout = torch.contiguous_format if setting.is_planar else torch.channels_last
    shapes = input_shape, weight_shape, (problem.images, weight_shape[0], *problem.out_size)
    tensors = [torch.rand(shape).to(memory_format=layout) for shape in shapes]

    def both(make):
        for count in (1, threads):
            torch.set_num_threads(count)
            yield nanoseconds(make())

    for algorithm in (*choice.FORWARD, *(choice.GRADIENT if is_eager else ())):
        is_hopeless = "implicit" in algorithm.name and problem.groups >= 16 and problem.channels < 3
        if only in algorithm.name and algorithm.supports(problem) and not is_hopeless:
            work = algorithm.work(problem) | choice.traffic(problem, setting)
            times = both(lambda a=algorithm: our_pass(a, problem, setting, *tensors))
            yield algorithm.name, work, *times
    theirs = [(cost.torch_work, torchs_passes(geometry, setting, *tensors))] if is_eager else []
    if is_eager and min(problem.out_size) > 1:
        theirs.append((cost.pooling_work, torchs_pooling(tensors[2])))
    for work, runs in theirs:
        for name, run in runs.items():
            if only in name:
                yield name, work(problem, setting), *both(lambda run=run: run)


def fit(name, rows, threads):
    works, alone, together = zip(*rows, strict=True)
    matrix = np.array([list(work.values()) for work in works], float) / np.array(alone)[:, None]
    norms = np.linalg.norm(matrix, axis=0) + 1e-30
    rates = nnls(matrix / norms, np.ones(len(rows)))[0] / norms
    errors = np.abs(np.log(matrix @ rates))
    print(f"{name}: {len(rows)} layers, median error {np.median(errors):.0%}")
    gains = [one / many - 1 for one, many in zip(alone, together, strict=True) if one > 2e5]
    further = min(statistics.median(gains) / max(threads - 1, 1), 1)
    fitted = dict(zip(works[0], rates, strict=True)) | {choice.FURTHER_THREAD: further}
    return {kind: float(f"{rate:.3g}") for kind, rate in fitted.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=3000)
    parser.add_argument("--only", default="", help="fit only the names that contain this")
    options = parser.parse_args()
    draw, threads, rows = random.Random(0), torch.get_num_threads(), collections.defaultdict(list)
    for _ in range(options.draws):
        for name, *row in measure_layer(draw, threads, options.only):
            rows[name].append(row)
    rates = json.loads(choice.RATES_FILE.read_text())
    rates[str(VECTOR_BITS)] |= {name: fit(name, rows[name], threads) for name in sorted(rows)}
    choice.RATES_FILE.write_text(json.dumps(rates, indent=2) + "\n")


if __name__ == "__main__":
    main()
