import re
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import mlfast
from mlfast import ops
from mlfast.ops.dispatch.backends import choose_kernel, log
from mlfast.ops.dispatch.internals import compiler_settings
from mlfast.ops.dispatch.plans import planned
from tests.backends import ROOT, launches, run_python, thread_count
from tests.ops.calls import each, make
from tests.ops.samples import OPS


def solves_with_kernel():
    with launches() as names:
        ops.eigh(torch.randn(1000, 3, 3))
    return bool(names)


def test_choice_nests_and_is_restored_after_an_error():
    with mlfast.use_backend("reference"):
        with pytest.raises(ZeroDivisionError), mlfast.use_backend("numba"):
            _ = solves_with_kernel() / 0
        assert not solves_with_kernel()
    assert solves_with_kernel()


def test_choice_belongs_to_one_thread():
    with mlfast.use_backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(solves_with_kernel).result()


def test_backward_keeps_the_choice_of_forward():
    weight = torch.randn(8, 8, 3, 3, requires_grad=True)
    with mlfast.use_backend("numba"):
        out = ops.conv2d_relu(torch.randn(1, 8, 6, 6), weight)
    with mlfast.use_backend("reference"), launches() as names:
        out.sum().backward()
    assert names


def test_a_rule_that_may_time_the_kernel_is_asked_only_if_that_can_run():
    x, loses = torch.ones(2), mock.Mock(return_value=False)
    assert not choose_kernel("op", x.half(), wins=loses)
    with mlfast.use_backend("numba"):
        assert choose_kernel("op", x, wins=loses)
    loses.assert_not_called()
    assert not choose_kernel("op", x, wins=loses)
    assert choose_kernel("op", x, wins=lambda: True)


def test_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="one of 'numba'"), mlfast.use_backend("fast"):
        pass


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_unusable_backend_is_refused(name):
    with pytest.raises(RuntimeError, match="not usable"), mlfast.use_backend(name):
        pass


def test_interpreter_serves_cpu_tensors_forward_and_backward():
    pytest.importorskip("triton")
    program = """
import torch, mlfast
from mlfast.ops.dispatch.backends import choose_kernel, log
from mlfast.ops.dispatch.registry import KernelOp, unplanned

kernel = KernelOp(
    "_double", "(Tensor x) -> Tensor", fake=torch.empty_like,
    cpu=unplanned(lambda x: print("cpu") or 2 * x), gpu=unplanned(lambda x: print("gpu") or 2 * x),
    setup_context=lambda ctx, inputs, output: None,
    backward=lambda ctx, gradient: kernel(gradient, ctx.backend),
)
double = lambda x: kernel(x, choose_kernel("double", x, gpu="triton"))
x = torch.ones((), requires_grad=True)
plain = double(x)
with mlfast.use_backend("triton"):
    interpreted = double(x)
    plain.backward()
    try:
        mlfast.ops.eigh(torch.eye(2))
    except RuntimeError:
        print("refused")
interpreted.backward()
"""
    printed = run_python("-c", program, TRITON_INTERPRET=1).split()
    assert printed == ["cpu", "gpu", "cpu", "refused", "gpu"]


def test_forced_backend_raises_if_it_cannot_serve():
    with mlfast.use_backend("numba"):
        with pytest.raises(RuntimeError, match=r"a tensor is torch\.bfloat16"):
            ops.conv2d_relu(torch.randn(1, 4, 5, 5).bfloat16(), torch.randn(4, 4, 3, 3).bfloat16())
        with pytest.raises(RuntimeError, match="function transform"):
            torch.vmap(ops.covariance)(torch.randn(2, 5, 3))


def test_a_plan_is_made_once_for_each_description():
    planner = mock.Mock(__name__="planner", return_value=lambda *_: None)
    call, x = planned(planner), torch.zeros(2, 3)
    different = [
        (x, 1), (x, 1.0), (x, [1]), (x, (1,)), (x, (1.0,)),
        (x.double(), 1), (x.T, 1), (x.T.contiguous(), 1),
        (x.clone().requires_grad_(), 1), (torch._neg_view(x), 1), (x.to("meta"), 1),
    ]  # fmt: skip
    modes = torch.no_grad(), torch.autocast("cpu"), mlfast.use_backend("numba"), thread_count(5)
    for arguments in 2 * different:
        call(*arguments)
    for mode in modes:
        with mode:
            call(x + 1, 1), call(x + 2, 1)
    assert planner.call_count == len(different) + len(modes)


def test_a_description_keeps_no_tensor_and_no_generator():
    planner = mock.Mock(__name__="planner", return_value=lambda *_: None)
    call = planned(planner)
    for _ in range(2):
        call((torch.zeros(2), [torch.zeros(3)]), torch.Generator())
    assert planner.call_count == 1


@each(OPS)
def test_a_repeated_call_chooses_nothing(op):
    tensors, options = make(op, dtype=torch.float32)
    op(tensors, options)
    with mock.patch.object(log, "debug") as choices:
        op(tensors, options)
    choices.assert_not_called()


def test_private_names_of_torch_that_lint_misses_are_in_their_module_too():
    """ruff passes `import torch._x`, and takes `torch._x_` for a public name."""
    private = re.compile(r"\btorch(?!\.ops\.mlfast)(\.\w+)*\._[a-zA-Z]")
    files = [*(ROOT / "mlfast").rglob("*.py"), *(ROOT / "kernels").rglob("*.py")]
    assert [file.name for file in files if private.search(file.read_text())] == ["internals.py"]


def test_compiler_settings_hold_in_overlapping_calls_and_are_restored():
    config, steps = torch._dynamo.config, [threading.Event() for _ in range(3)]

    @compiler_settings(recompile_limit=99)
    def limit_after(announced, awaited):
        announced.set()
        assert awaited.wait(60)
        return config.recompile_limit

    before = config.recompile_limit
    with ThreadPoolExecutor(2) as pool:  # the first to begin is also the first to end
        first = pool.submit(limit_after, *steps[:2])
        steps[0].wait(60)
        first.add_done_callback(lambda _: steps[2].set())
        assert (limit_after(*steps[1:]), first.result()) == (99, 99)
    assert config.recompile_limit == before


def test_fork_after_parallel_work_and_during_a_compilation(tmp_path):
    program = """
import multiprocessing, threading, time, torch, mlfast
work = lambda: mlfast.ops.covariance(torch.rand(20_000, 50)).sum() + torch.rand(1 << 20).sum()
def fork():
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start(), child.join(100), print(child.exitcode), child.kill()
(compiling := threading.Thread(target=work)).start(), time.sleep(0.3), fork()
compiling.join(), work(), fork()
"""
    printed = run_python("-c", program, NUMBA_CACHE_DIR=tmp_path, OMP_NUM_THREADS=2)
    assert printed.split() == ["0", "0"]
