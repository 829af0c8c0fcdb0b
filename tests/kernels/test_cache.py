import os
import shutil
from concurrent.futures import ThreadPoolExecutor

from tests.backends import ROOT, run_python

# Prints how many kernels were compiled, after checking what one of them computes.
PROGRAM = """
import sys, torch
from unittest import mock
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in type(finder).__module__]
from mlfast.kernels.cpu.compiler import machine_code
from mlfast.kernels.cpu.gemm.packing import pack_panels
with mock.patch.object(machine_code, "assemble", wraps=machine_code.assemble) as assemble:
    assert pack_panels(torch.ones(1, 3, 5), 8).sum() == 15
print(assemble.call_count)
"""


KERNELS = 2  # that one, and the one that runs a team


def compilations(cache, **options):
    return int(run_python("-B", "-c", PROGRAM, NUMBA_CACHE_DIR=cache, **options))


def test_cache_is_used_until_it_is_damaged_or_a_helper_changes(tmp_path):
    cache, source = tmp_path / "cache", tmp_path / "source"
    shutil.copytree(
        ROOT / "mlfast", source / "mlfast", ignore=shutil.ignore_patterns("__pycache__")
    )
    installed = sorted(source.rglob("*"))
    assert [compilations(cache, cwd=source), compilations(cache, cwd=source)] == [KERNELS, 0]
    assert sorted(source.rglob("*")) == installed  # so an install may be read-only

    entry = next(cache.rglob("*.kernel"))
    entry.write_bytes(entry.read_bytes()[:-100])
    assert compilations(cache, cwd=source) == 1

    def edit(name):
        with (source / "mlfast/kernels/cpu" / name).open("a") as module:
            module.write("# edited\n")

    unused = entry.with_name("unused.kernel")
    unused.touch()
    os.utime(unused, (0, 0))
    edit("eigh/solver.py")
    assert compilations(cache, cwd=source) == 0
    edit("copy.py")
    assert compilations(cache, cwd=source) == 1
    assert len(list(cache.rglob("*.kernel"))) == KERNELS


def test_kernels_run_with_nowhere_to_cache(tmp_path):
    (tmp_path / "file").touch()  # unlike permissions, this stops root too
    assert compilations(tmp_path / "file" / "cache") == KERNELS


def test_processes_fill_a_cold_cache_together(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(compilations, [tmp_path] * 3)) >= KERNELS
    assert [path.suffix for path in (tmp_path / "mlfast").rglob("*") if path.is_file()] == [
        ".kernel"
    ] * KERNELS
    assert compilations(tmp_path) == 0
