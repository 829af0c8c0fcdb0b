"""Compiles each kernel ahead of time, with the arguments that its launcher gives it."""

import itertools
import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from mlfast.kernels.gpu import covariance
from mlfast.kernels.gpu.conv import passes
from mlfast.kernels.gpu.rbm.gibbs import gibbs

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
SHARED_MEMORY = 99 << 10  # for one program on sm_86 and sm_89, the least from sm_80 on
SPILLED = 256  # bytes a thread: a few registers, for the sake of a second program


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled(request, monkeypatch, tmp_path):
    """Launches compile and check their kernel, and leave its PTX here under its name."""
    ptx, run = {}, jit.JITFunction.run
    absent_gpu = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda _: None,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )

    def compile_only(kernel, *arguments, warmup, **options):
        binary = run(kernel, *arguments, warmup=True, **options)
        assert binary.metadata.shared <= SHARED_MEMORY
        assert stack_bytes(binary.asm["cubin"], tmp_path) <= SPILLED
        ptx[binary.name] = binary.asm["ptx"]

    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=absent_gpu))
    monkeypatch.setattr(jit.JITFunction, "run", compile_only)
    return ptx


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
    mask = torch.empty(images, pooled, pooled, filters, dtype=torch.uint8)
    plan = passes.Plan((1, 1), (0, 0), (size, size), activation, allow_tf32)
    passes.forward(input, weight, bias, sums, plan, out, mask)
    if channels >= 16:
        passes.gradient_of_sums(out, mask, activation, sums)
        out, plan = sums, plan._replace(activation="none")
    passes.parameter_gradients(out, mask, input, plan, weight, bias)


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: "-".join(map(str, layer[:4])))
def test_convolution(layer, compiled):
    train(*layer)
    precision, channels = layer[:2]
    for kernel in ("convolve_tile", "gradient_share"):
        assert tensor_core_types(compiled[kernel]) == {precision} - {"ieee"}
        if channels % 16 == 0:
            assert re.search(r"cp\.async\.cg|ld\.global\S*\.v4", compiled[kernel])
    assert not any(map(has_atomics, compiled.values()))


def test_the_layers_cover_every_tile():
    def tiles(precision, channels, filters, *_):
        dtype, allow_tf32 = PRECISIONS[precision]
        plan = passes.Plan((1, 1), (0, 0), (1, 1), "none", allow_tf32)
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
def test_covariance(d, weighted, compiled):
    measure(torch.empty(5, 100, d), torch.empty(5, 100) if weighted else None)
    assert tensor_core_types(compiled["segment_moments"]) == {"bf16"}
    assert not has_atomics(compiled["segment_moments"])


# Gibbs sampling


def sample(chains, n_visible, n_hidden, units="bernoulli", n_states=1, is_clamped=False):
    start, weight = torch.empty(chains, n_visible), torch.empty(n_visible, n_hidden)
    clamp, seed = start.bool() if is_clamped else None, torch.empty(2, dtype=torch.int64)
    gibbs(start, weight, start[0], weight[0], clamp, torch.empty(chains), seed, 9, units, n_states)


@pytest.mark.parametrize("is_clamped", [False, True])
@pytest.mark.parametrize(("units", "n_states"), [("bernoulli", 1), ("gaussian", 1), ("potts", 7)])
def test_gibbs(units, n_states, is_clamped, compiled):
    sample(200, 784, 500, units, n_states, is_clamped)
    assert tensor_core_types(compiled["run_chains"]) == {"bf16"}
    assert "cp.async" in compiled["run_chains"]


@pytest.mark.parametrize("compiled", [90], indirect=True)
def test_sizes_of_one(compiled):
    """The compiler, unlike the interpreter, turns an argument of 1 into a constant."""
    train("f16", 1, 1, "relu", torch.contiguous_format, images=1, side=1, kernel=1)
    train("tf32", 16, 1, "max", torch.contiguous_format, images=1, side=2, kernel=1)
    measure(torch.empty(1, 1, 1), torch.empty(1, 1))
    sample(1, 1, 1, is_clamped=True)
    assert len(compiled) == 7
