"""Prints the seconds that `import mlfast` and each op's first call take, in fresh processes.

Usage: python -m benchmarks.start_up
"""

import os
import subprocess
import sys
import tempfile

_PROGRAM = """
import time, torch
x, w, v = torch.rand(8, 64, 32, 32), torch.rand(64, 64, 3, 3), torch.rand(512, 256)
start = time.perf_counter()
from mlfast import ops
imported = time.perf_counter()
{call}
print(imported - start, time.perf_counter() - imported)
"""
_CALLS = {
    "conv2d_relu": "ops.conv2d_relu(x, w)",
    "conv2d_relu, with backward": "ops.conv2d_relu(x, w.requires_grad_()).sum().backward()",
    "covariance": "ops.covariance(x)",
    "eigh": "ops.eigh(x)",
    "pca": "ops.pca(x, 2)",
    "nearest_neighbors": "ops.nearest_neighbors(v, 5)",
    "gibbs": "ops.gibbs(v, v[:256], v[0], v[0])",
    "free_energy": "ops.free_energy(v, v[:256], v[0], v[0])",
}


def _seconds(call, cache):
    command = [sys.executable, "-c", _PROGRAM.format(call=call)]
    output = subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache})
    return [float(word) for word in output.split()]


def main():
    print("| Op | Import | First call ever | First call in a later process |")
    print("| --- | ---: | ---: | ---: |")
    for name, call in _CALLS.items():
        with tempfile.TemporaryDirectory() as cache:
            (_, cold), (importing, warm) = _seconds(call, cache), _seconds(call, cache)
        print(f"| `{name}` | {importing:.2f} s | {cold:.1f} s | {warm:.2f} s |")


if __name__ == "__main__":
    main()
