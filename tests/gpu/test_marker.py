from tests.backends import run_python


def test_requiring_a_gpu_turns_skips_into_failures():
    program = """
import os, pytest
for required in ("0", "1"):
    os.environ["MLFAST_REQUIRE_GPU"] = required
    print("exit", pytest.main(["-m", "gpu", "tests/gpu/cuda/test_eigh.py::test_sizes"]).name)
"""
    printed = run_python("-c", program, CUDA_VISIBLE_DEVICES="")
    assert (
        printed.index("exit OK") < printed.index("allows no skip") < printed.index("exit TESTS_F")
    )
