"""Builds mlfast offline, runs everything that needs a GPU, and writes one report.

Each stage has a deadline. One that misses it is interrupted and reported with what it finished.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SITE = ROOT / "build/gpu"  # the installed package, beside copies of the tests and benchmarks
START = time.monotonic()

# Shares of the whole time, by the end of which each stage must be done.
BUILD_BY, TESTS_BY, SANITIZERS_BY, BENCHMARKS_BY = 0.2, 0.48, 0.62, 0.96
GRACE_SECONDS = 8  # for an interrupted pytest to write its results
LOG_LINES = 150

WORKERS = max(1, min(12, (os.cpu_count() or 1) - 2))  # mostly compiling; each holds a CUDA context
PYTEST = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "--show-capture=no"]
PYTEST += ["-W", "error:mlfast's"]  # or torch would stand in for a kernel that fails its trial
TESTS = [*PYTEST, "-p", "no:benchmark", "--dist=worksteal"]
CONTRACT = "tests/gpu/test_contract.py::test_values_and_gradients"
SPECTRA = "tests/gpu/cuda/test_eigh.py::test_hard_spectra_within_four_times_lapack"
# Triton's compiler places its own barriers, so only our C++ is checked for races.
OUR_CPP = "--kernel-name=kernel_substring=mlfast"
SANITIZERS = {
    "memcheck": ([], [CONTRACT, "-k", "float32", f"-n{max(1, WORKERS - 4)}"]),
    "racecheck": ([OUR_CPP], [SPECTRA, "-k", "float32", "-n2"]),
    "synccheck": ([OUR_CPP], [SPECTRA, "tests/gpu/cuda/test_pca.py", "-k", "float32", "-n0"]),
}
# The quickest first, in case time runs out.
RACES = [f"benchmarks/gpu/test_{op}.py" for op in ("eigh", "covariance", "gibbs", "conv")]
BENCHMARKS = [*PYTEST, *RACES, "--benchmark-quiet", "--benchmark-json=benchmarks.json"]

DESCRIBE = """
import platform, torch, triton
from mlfast.ops.dispatch.availability import why_unusable
print(f"Python {platform.python_version()}, torch {torch.__version__}, Triton {triton.__version__}")
for backend in ("triton", "cuda"):
    if missing := why_unusable(backend):
        raise SystemExit(f"the {backend} back end is not usable: {missing}")
print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}")
"""
TABULATE = """
import json, pathlib
from benchmarks.tables import missed_targets, results_of, tables
results = results_of(json.loads(pathlib.Path("benchmarks.json").read_text()))
for name, table in tables(results).items():
    print(f"## {name}", table, sep="\\n\\n", end="\\n\\n")
print(*missed_targets(results), sep="\\n\\n")
"""


class Stage(NamedTuple):
    name: str
    verdict: str
    seconds: float
    output: str

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"


def _wait(process: subprocess.Popen[bytes], deadline: float) -> str:
    try:
        return "failed" if process.wait(max(0, deadline - time.monotonic())) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        for signal_number in (signal.SIGINT, signal.SIGKILL):
            if process.poll() is None:
                os.killpg(process.pid, signal_number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_SECONDS)


def run(name: str, command: list[str], deadline: float, **settings: str) -> Stage:
    """Run a command in `SITE`, keeping its whole output in a log there."""
    start, log = time.monotonic(), SITE / f"{name}.log"
    environment = os.environ | {"MLFAST_REQUIRE_GPU": "1", "PYTHONUNBUFFERED": "1"} | settings
    with log.open("w") as file:
        try:
            process = subprocess.Popen(
                command, cwd=SITE, env=environment, stdout=file, stderr=file, process_group=0
            )
        except FileNotFoundError:
            verdict = f"failed: {command[0]} is not on PATH"
        else:
            verdict = _wait(process, deadline)
    stage = Stage(name, verdict, time.monotonic() - start, log.read_text(errors="replace").strip())
    print(f"{name}: {verdict} in {stage.seconds:.0f} s", flush=True)
    return stage


def build(deadline: float) -> Stage:
    shutil.rmtree(SITE, ignore_errors=True)
    for folder in ("tests", "benchmarks"):
        shutil.copytree(ROOT / folder, SITE / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", SITE)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-requires-python"]
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", str(SITE), str(ROOT)]
    return run("build", command, deadline, CUDAARCHS=os.environ.get("CUDAARCHS", "native"))


def sanitize(tool: str, deadline: float) -> Stage:
    options, tests = SANITIZERS[tool]
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *options]
    # Libraries probe the driver with calls that fail, and torch's allocator would hide overruns.
    command = [*sanitizer, "--report-api-errors=no", "--launch-timeout=0", *TESTS, *tests]
    return run(tool, command, deadline, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def check(seconds: float) -> Iterator[Stage]:
    """Run the stages in turn, as far as there is a point in going on."""
    yield (built := build(START + BUILD_BY * seconds))
    if not built.passed:
        return
    yield (machine := run("machine", [sys.executable, "-c", DESCRIBE], START + TESTS_BY * seconds))
    if not machine.passed:
        return
    yield run("tests", [*TESTS, "tests/gpu", f"-n{WORKERS}"], START + TESTS_BY * seconds)
    with ThreadPoolExecutor(len(SANITIZERS)) as pool:
        yield from pool.map(
            lambda tool: sanitize(tool, START + SANITIZERS_BY * seconds), SANITIZERS
        )
    yield run("benchmarks", BENCHMARKS, START + BENCHMARKS_BY * seconds)
    if (SITE / "benchmarks.json").exists():
        yield run("tables", [sys.executable, "-c", TABULATE], START + seconds)


def report(stages: list[Stage]) -> str:
    lines = ["# GPU check", "", "| Stage | Result | Seconds | Last line |", "| --- " * 4 + "|"]
    details = []
    for stage in stages:
        tail = stage.output.splitlines()[-LOG_LINES:] or [""]
        if stage.name in ("machine", "tables") and stage.passed:
            details += ["", stage.output]
            continue
        last = tail[-1].strip("= ").replace("|", "/")
        lines.append(f"| {stage.name} | {stage.verdict} | {stage.seconds:.0f} | {last} |")
        if not stage.passed:
            details += ["", f"## The end of {stage.name}.log", "", "```", *tail, "```"]
    return "\n".join([*lines, *details, ""])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, required=True)
    parser.add_argument("--minutes", type=float, required=True)
    arguments = parser.parse_args()

    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    stages = []
    for stage in check(60 * arguments.minutes):
        stages.append(stage)
        arguments.report.write_text(report(stages))  # so that a killed run leaves one too
    print(f"\n{report(stages)}\nThis is {arguments.report}. Whole logs are in {SITE}.")
    return 0 if all(stage.passed for stage in stages) else 1


if __name__ == "__main__":
    sys.exit(main())
