"""Prints what `freeze` costs beside its time: first calls, memory and error, in fresh processes.

It also gives each network's share of the arithmetic peak, at this and at AVX2's vector width.

Usage: python -m benchmarks.frozen_costs [first-calls | peaks | memory | errors]
"""

import os
import subprocess
import sys
import tempfile
import time

import torch

import mlfast
from benchmarks.networks import NETWORKS, calibrated, flops
from benchmarks.race import resident_bytes
from mlfast.cli.timing import take_turn


def _in_new_process(function, *arguments, **environment):
    program = f"from {__spec__.name} import *; print(*{function.__name__}(*{arguments}))"
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | environment)
    return [float(word) for word in output.split()]


def first_call(name):
    """Processor seconds: from `freeze` to the first result, and what a third size adds."""
    make, (channels, *size) = NETWORKS[name]
    model, seconds = make(), []
    start, frozen = time.process_time(), mlfast.freeze(model)
    for change in (0, 32, -32, -32):
        frozen(torch.randn(1, channels, *(side + change for side in size)))
        seconds.append(time.process_time() - start)
        start = time.process_time()
    return seconds[0], seconds[1], seconds[2] - seconds[3]


def shares_of_peak():
    from benchmarks.roofline import peak_flops

    peak = peak_flops()
    for make, shape in NETWORKS.values():
        model, x = make().eval(), torch.randn(1, *shape)
        frozen = mlfast.freeze(model)
        frozen(x)
        yield flops(model, x) / take_turn(lambda frozen=frozen, x=x: frozen(x)) / peak


def serving_memory(is_frozen):
    """The original stays in memory, and the snapshot has served batches of 1 and of 8."""
    model = calibrated(*NETWORKS["ResNet-18"])
    served = mlfast.freeze(model) if is_frozen else model
    with torch.no_grad():
        for batch in (1, 8, 1, 8):
            served(torch.randn(batch, 3, 224, 224))
    return [resident_bytes("VmRSS")]


def print_first_calls():
    print("| Network | First call ever | In a later process | Second size | Third size |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name in NETWORKS:
        with tempfile.TemporaryDirectory() as cache:
            settings = {"NUMBA_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}
            cold, warm = (_in_new_process(first_call, name, **settings) for _ in range(2))
        print(f"| {name} | {cold[0]:.1f} s | {warm[0]:.1f} s | {warm[1]:.1f} s | {warm[2]:.2f} s |")


def print_peaks():
    columns = [_in_new_process(shares_of_peak, MLFAST_VECTOR_BITS=bits) for bits in ("512", "256")]
    print("| Network | 512 bits | 256 bits |\n| --- | ---: | ---: |")
    for name, wide, narrow in zip(NETWORKS, *columns, strict=True):
        print(f"| {name} | {wide:.0%} | {narrow:.0%} |")


def print_memory():
    (eager,) = _in_new_process(serving_memory, False)
    with tempfile.TemporaryDirectory() as cache:
        (cold,), (warm,) = (
            _in_new_process(serving_memory, True, NUMBA_CACHE_DIR=cache) for _ in range(2)
        )
    print(f"Serving ResNet-18 takes {(warm - eager) / 1e6:.0f} MB more than in eager torch,")
    print(f"and {(cold - eager) / 1e6:.0f} MB more in the process that compiles its kernels.")


def print_errors():
    import timm
    from sklearn.datasets import load_sample_images

    photographs = torch.stack([torch.tensor(image) for image in load_sample_images().images])
    x = photographs.permute(0, 3, 1, 2)[:, :, 100:324, 200:424].contiguous() / 64 - 2
    for name in ("resnet18.a1_in1k", "resnet50.a1_in1k"):
        model = timm.create_model(name, pretrained=True).eval()
        with torch.no_grad():
            expected = model(x)
        difference = mlfast.freeze(model)(x) - expected
        error = difference.abs().max()
        print(f"{name}: {error:.1e} at most, {difference.norm() / expected.norm():.1e} in L2")


PARTS = {
    "first-calls": print_first_calls,
    "peaks": print_peaks,
    "memory": print_memory,
    "errors": print_errors,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
