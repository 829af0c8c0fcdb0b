import doctest
import importlib
import pkgutil
import re

import pytest

import mlfast
from tests.backends import ROOT, run_python

MODULES = [
    module.name
    for module in pkgutil.walk_packages(mlfast.__path__, "mlfast.")
    if "._" not in module.name and ".gpu" not in module.name  # which needs Triton
]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


def test_import_loads_nothing_heavy_and_does_not_start_cuda():
    program = """
import sys, torch
before = set(sys.modules)
import mlfast
assert not torch.cuda.is_initialized()
torch.ops.mlfast.conv2d_relu
print(*set(sys.modules) - before)
"""
    loaded = set(run_python("-c", program).split())
    heavy = {
        "numba",
        "llvmlite",
        "sklearn",
        "scipy",
        "matplotlib",
        "triton",
        "torch._dynamo",
        "sympy",
    }
    assert "mlfast.ops" in loaded
    assert not loaded & heavy


def test_docstring_examples():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_the_manual(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    script = tmp_path / "page.py"
    script.write_text("\n".join([*blocks, "print('done')"]))
    assert run_python(script, cwd=tmp_path).endswith("done\n")


def test_api_reference_is_current():
    printed = run_python("docs/build_api.py", PYTHONIOENCODING="utf-8")
    assert printed == (ROOT / "docs/api.md").read_text(), "run `make docs`"
