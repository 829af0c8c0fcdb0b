"""Compiles each kernel ahead of time, with the arguments that its launcher gives it."""

import itertools
import random
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from mlfast.kernels.epilogue import RELU, Epilogue, Pool
from mlfast.kernels.gpu import covariance
from mlfast.kernels.gpu.conv import passes
from mlfast.kernels.gpu.rbm.gibbs import gibbs
from mlfast.kernels.sizes import round_up

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
SHARED_MEMORY = 99 << 10  # for one program on sm_86 and sm_89, the least from sm_80 on
SPILLED = 256  # bytes a thread: a few registers, for the sake of a second program


@pytest.fixture(params=[pytest.param(80, marks=pytest.mark.slow), 90], ids="sm_{}".format)
def binaries(request, monkeypatch):
    """Launches only compile their kernel and check that it could run. It is appended here."""
    launched, run = [], jit.JITFunction.run
    absent_gpu = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda _: None,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )

    def compile_only(kernel, *arguments, warmup, **options):
        assert all(map(is_sealed, arguments))
        launched.append(run(kernel, *arguments, warmup=True, **options))
        assert launched[-1].metadata.shared <= SHARED_MEMORY

    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=absent_gpu))
    monkeypatch.setattr(jit.JITFunction, "run", compile_only)
    return launched


def is_sealed(argument):
    """Whether each tuple that holds tuples ends in a constant: see `SEAL`."""
    inner = [x for x in argument if isinstance(x, tuple)] if isinstance(argument, tuple) else []
    return not inner or (isinstance(argument[-1], tl.constexpr) and all(map(is_sealed, inner)))


def ptx_by_name(binaries, folder):
    """Also requires that no kernel spills much, which only usual strides can promise."""
    for binary in binaries:
        assert stack_bytes(binary.asm["cubin"], folder) <= SPILLED
    return {binary.name: binary.asm["ptx"] for binary in binaries}


def stack_bytes(cubin, folder):
    (folder / "cubin").write_bytes(cubin)
    command = triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", folder / "cubin"
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def tensor_core_types(ptx):
    return set(re.findall(r"mma(?:_async)?\.sync\S*\.(tf32|bf16|f16)\b", ptx))


def has_atomics(ptx):
    return bool(re.search(r"\s(atom|red)\.", ptx))


# Convolution

PRECISIONS = {"f16": (F16, False), "bf16": (BF16, False), "tf32": (F32, True), "ieee": (F32, False)}
EPILOGUES = {
    "none": Epilogue(),
    "relu": Epilogue(RELU),
    "max": Epilogue(RELU, pool=Pool.MAX),
    "avg": Epilogue(RELU, pool=Pool.AVERAGE),
}
# Each tile at each element size. Activations and layouts take turns.
LAYERS = [
    ("f16", 3, 32, "avg", torch.channels_last),
    ("bf16", 3, 64, "max", torch.contiguous_format),
    ("bf16", 64, 32, "relu", torch.contiguous_format),
    ("f16", 64, 64, "max", torch.channels_last),
    ("f16", 3, 70, "relu", torch.channels_last),
    ("tf32", 3, 70, "relu", torch.channels_last),
    ("tf32", 1, 32, "max", torch.contiguous_format),
    ("tf32", 24, 80, "relu", torch.channels_last),
    ("tf32", 16, 32, "none", torch.channels_last),
    ("tf32", 32, 64, "avg", torch.contiguous_format),
    ("ieee", 16, 20, "avg", torch.channels_last),
    ("ieee", 3, 64, "max", torch.contiguous_format),
]


def train(precision, channels, filters, activation, layout, images=6, side=14, kernel=3):
    """Launch what a step of training does, given a residual and no gradient for the input."""
    (dtype, allow_tf32), size = PRECISIONS[precision], side - kernel + 1
    pooled = size // 2 if activation in ("max", "avg") else size
    input, weight, sums, out = (
        torch.empty(shape, dtype=dtype, memory_format=layout)
        for shape in (
            (images, channels, side, side),
            (filters, channels, kernel, kernel),
            (images, filters, size, size),
            (images, filters, pooled, pooled),
        )
    )
    bias = torch.empty(filters, dtype=dtype)
    mask = torch.empty(images, pooled, pooled, round_up(filters, 16), dtype=torch.uint8)
    plan = passes.Plan((1, 1), (0, 0), (size, size), EPILOGUES[activation], allow_tf32)
    passes.forward(input, weight, bias, sums, plan, out, mask)
    if channels >= 16:
        passes.gradient_of_sums(out, mask, plan, sums)
        out, plan = sums, plan._replace(epilogue=Epilogue())
    passes.parameter_gradients(out, mask, input, plan, weight, bias)


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: "-".join(map(str, layer[:4])))
def test_convolution(layer, binaries, tmp_path):
    train(*layer)
    compiled = ptx_by_name(binaries, tmp_path)
    precision, channels = layer[:2]
    for kernel in ("convolve_tile", "gradient_share"):
        assert tensor_core_types(compiled[kernel]) == {precision} - {"ieee"}
        if channels % 16 == 0:
            assert re.search(r"cp\.async\.cg|ld\.global\S*\.v4", compiled[kernel])
    assert not any(map(has_atomics, compiled.values()))


def test_the_layers_cover_every_tile():
    def tiles(precision, channels, filters, *_):
        dtype, allow_tf32 = PRECISIONS[precision]
        plan = passes.Plan((1, 1), (0, 0), (1, 1), Epilogue(), allow_tf32)
        layer = plan.layer(torch.empty(filters, channels, 1, 1))
        choices = passes.forward_tile, passes.gradient_tile
        return {(choose, choose(layer, dtype), dtype.itemsize, allow_tf32) for choose in choices}

    counts = 1, 3, 16, 24, 32, 33, 48, 64, 200, 512
    every_layer = itertools.product(PRECISIONS, counts, counts)
    possible, tested = (
        set().union(*itertools.starmap(tiles, some)) for some in (every_layer, LAYERS)
    )
    assert possible == tested


# Covariance


def measure(x, weights):
    covariance.moments(x, weights, x[:, 0], torch.empty(len(x)))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "d", {covariance.tile_for(d): d for d in (*range(1, 64, 3), 64, 65, 384)}.values()
)
def test_covariance(d, weighted, binaries, tmp_path):
    measure(torch.empty(5, 100, d), torch.empty(5, 100) if weighted else None)
    compiled = ptx_by_name(binaries, tmp_path)
    assert tensor_core_types(compiled["segment_moments"]) == {"bf16"}
    assert not has_atomics(compiled["segment_moments"])


# Gibbs sampling


def sample(chains, n_visible, n_hidden, units="bernoulli", n_states=1, is_clamped=False):
    start, weight = torch.empty(chains, n_visible), torch.empty(n_visible, n_hidden)
    clamp, seed = start.bool() if is_clamped else None, torch.empty(2, dtype=torch.int64)
    gibbs(start, weight, start[0], weight[0], clamp, torch.empty(chains), seed, 9, units, n_states)


@pytest.mark.parametrize("is_clamped", [False, True])
@pytest.mark.parametrize(("units", "n_states"), [("bernoulli", 1), ("gaussian", 1), ("potts", 7)])
def test_gibbs(units, n_states, is_clamped, binaries, tmp_path):
    sample(200, 784, 500, units, n_states, is_clamped)
    compiled = ptx_by_name(binaries, tmp_path)
    assert tensor_core_types(compiled["run_chains"]) == {"bf16"}
    assert "cp.async" in compiled["run_chains"]


# Any shapes and strides. The compiler, unlike the interpreter, specialises on each integer that is
# 1 or a multiple of 16, and on each aligned address. `make test-oldest-triton` repeats these.


@pytest.mark.parametrize("binaries", [90], indirect=True)
def test_any_size_may_be_one(binaries, tmp_path):
    train("f16", 1, 1, "relu", torch.contiguous_format, images=1, side=1, kernel=1)
    train("tf32", 16, 1, "max", torch.contiguous_format, images=1, side=2, kernel=1)
    measure(torch.empty(1, 1, 1), torch.empty(1, 1))
    sample(1, 1, 1, is_clamped=True)
    assert len(ptx_by_name(binaries, tmp_path)) == 7


@pytest.mark.parametrize("binaries", [90], indirect=True)
def test_any_segments_merge_with_a_shared_divisor(binaries):
    x = torch.empty(2, 600, 40)
    covariance.moments(x, None, x[:, 0], torch.empty(1).expand(2))
    assert len(binaries) == 2


class Draw(random.Random):
    def size(self, *others):
        return self.choice((1, 2, 7, 16, 48, *others))

    def maybe(self, value):
        return self.choice((None, value))

    def tensor(self, *shape, dtype=F32, is_written=False):
        """Its axes lie in any order, and may be sliced or, if it is only read, broadcast."""
        strides, step = [0] * len(shape), self.choice((1, 1, 1, 2))
        for axis in self.sample(range(len(shape)), len(shape)):
            if is_written or self.random() > 0.15:
                strides[axis], step = step, step * (shape[axis] + self.choice((0, 0, 0, 1)))
        return torch.empty(step + 1, dtype=dtype).as_strided(shape, strides, self.choice((0, 0, 1)))


def draws(count):
    """Seeds, on the two targets in turn."""
    cases = [
        pytest.param(seed, (80, 90)[seed % 2], marks=[pytest.mark.slow] * (seed >= 2))
        for seed in range(count)
    ]
    return pytest.mark.parametrize(("seed", "binaries"), cases, indirect=["binaries"])


@draws(12)
def test_any_convolution(seed, binaries):
    draw, (dtype, allow_tf32) = Draw(seed), list(PRECISIONS.values())[seed // 2 % 4]
    images, channels, filters = draw.size(), draw.size(3, 64), draw.size(64, 70)
    activation = draw.choice(("none", "relu", "max", "avg"))
    pooled, kernel, stride, padding = (
        (draw.choice(options), draw.choice(options))
        for options in ((1, 3, 16), (1, 2, 3), (1, 1, 1, 2), (0, 0, 1))
    )
    size = tuple(count * (2 if activation in ("max", "avg") else 1) for count in pooled)
    sides = [
        max(1, (count - 1) * step + taps - 2 * margin)
        for count, step, taps, margin in zip(size, stride, kernel, padding, strict=True)
    ]
    shapes = {
        "input": (images, channels, *sides),
        "weight": (filters, channels, *kernel),
        "bias": (filters,),
        "sums": (images, filters, *size),
        "out": (images, filters, *pooled),
    }
    (input, weight, bias, sums, gradient), (d_input, d_weight, d_bias, d_sums, out) = (
        [draw.tensor(*shape, dtype=dtype, is_written=is_written) for shape in shapes.values()]
        for is_written in (False, True)
    )
    mask = torch.empty(images, *pooled, round_up(filters, 16), dtype=torch.uint8)
    plan = passes.Plan(stride, padding, size, EPILOGUES[activation], allow_tf32)

    passes.forward(input, weight, draw.maybe(bias), draw.maybe(sums), plan, out, mask)
    passes.gradient_of_sums(gradient, mask, plan, d_sums)
    passes.parameter_gradients(gradient, mask, input, plan, d_weight, d_bias)
    if stride == (1, 1):
        passes.input_gradient(sums, weight, plan, d_input)
    assert len(binaries) == 4 + (stride == (1, 1))


@draws(16)
def test_any_covariance(seed, binaries):
    draw = Draw(seed)
    batch, n, d = draw.size(), draw.size(512, 600, 600, 4096), draw.size(3, 20, 64, 65)
    weights = draw.maybe(draw.tensor(batch, n))
    covariance.moments(draw.tensor(batch, n, d), weights, draw.tensor(batch, d), draw.tensor(batch))
    assert len(binaries) == 1 + (n >= 512)


@draws(6)
def test_any_gibbs(seed, binaries):
    draw, units = Draw(seed), ("bernoulli", "gaussian", "potts")[seed % 3]
    n_states = draw.choice((2, 16)) if units == "potts" else 1
    chains, n_visible, n_hidden = draw.size(130), n_states * draw.size(65), draw.size(64)
    gibbs(
        draw.tensor(chains, n_visible),
        draw.tensor(n_visible, n_hidden),
        draw.tensor(n_visible),
        draw.tensor(n_hidden),
        draw.maybe(draw.tensor(chains, n_visible, dtype=torch.bool)),
        draw.maybe(draw.tensor(chains)),
        torch.empty(2, dtype=torch.int64),
        draw.size(),
        units,
        n_states,
    )
    assert [binary.name for binary in binaries] == ["split_tile", "split_tile", "run_chains"]
