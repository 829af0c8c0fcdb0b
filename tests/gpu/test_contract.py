"""What every op promises on a GPU. The truth is computed on the CPU in float64.

What needs no stream also runs on the CPU: on the shim, and with TRITON_INTERPRET=1 on Triton.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_map_only

import mlfast
from tests.accuracy import assert_identical, assert_near
from tests.backends import IS_INTERPRETED, on_backend
from tests.gpu.graphs import capture
from tests.ops.calls import (
    RELAYOUTS,
    KernelCalls,
    as_function,
    batched_names,
    gradients,
    leaves,
    make,
)
from tests.ops.samples import OPS

WITH_KERNEL = [op for op in OPS if op.gpu]
HALVES = [torch.float16, torch.bfloat16]
_SLEEP_CYCLES = 200_000_000  # about 0.1 s, which outlasts the launches behind it


def cases(ops, names=lambda op: ["tiny"], simulated=True):
    parameters = []
    for op in ops:
        is_simulated = simulated and (op.gpu == "cuda" or (op.gpu == "triton" and IS_INTERPRETED))
        for name in names(op):
            for device in ["cuda"] + ["cpu"] * is_simulated:
                marks = [pytest.mark.gpu] * (device == "cuda")
                parameters.append(
                    pytest.param(op, name, device, id=f"{op.name}-{name}-{device}", marks=marks)
                )
    return pytest.mark.parametrize(
        ("op", "name", "kernel_device"), parameters, indirect=["kernel_device"]
    )


def moved(tree, *where):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(*where), tree)


class Call:
    """An op on one sample, with its gradients if it has any that the kernels serve."""

    def __init__(self, op, name, device, dtype=torch.float32):
        self.op, self.is_differentiated = op, not op.is_random and op.name != "pca"
        tensors, options = make(op, name, dtype)
        self.exact, self.exact_options = moved(tensors, torch.float64), options
        self.tensors, self.options = moved(tensors, device), moved(options, device)
        with mlfast.use_backend("reference"):
            self.exact_cotangents = [torch.randn(out.shape) for out in op(self.exact, options)]
        if op.ambiguous:
            self.exact_cotangents[0][op.ambiguous(**self.exact, **options)] = 0
        self.cotangents = moved(self.exact_cotangents, device)

    def _evaluate(self, function, tensors, options, cotangents, seed):
        if self.op.is_random and seed is not None:  # the CPU's generator gives any device one key
            options = options | {"generator": torch.Generator().manual_seed(seed)}
        if not self.is_differentiated:
            return function(tensors, options)
        tensors = leaves(tensors)
        outputs = function(tensors, options)
        return *(out.detach() for out in outputs), *gradients(outputs, tensors, cotangents)

    def __call__(self, tensors=None, function=None, seed=1):
        tensors = tensors or self.tensors
        return self._evaluate(function or self.op, tensors, self.options, self.cotangents, seed)

    def truth(self):
        with mlfast.use_backend("reference"):
            return self._evaluate(self.op, self.exact, self.exact_options, self.exact_cotangents, 1)

    def is_served(self):
        """Whether the op has a kernel that accepts this sample."""
        if self.op.gpu is None:
            return False
        try:
            with mlfast.use_backend(self.op.gpu):
                self()
        except RuntimeError as error:
            if "back end cannot run" in str(error):
                return False
            raise
        return True

    def on_kernel_if_served(self):
        return on_backend(self.op.gpu) if self.is_served() else contextlib.nullcontext()


# Values


@cases(OPS, lambda op: op.samples)
def test_values_and_gradients(op, name, kernel_device, dtype):
    call = Call(op, name, kernel_device, dtype)
    untouched = {key: tensor.clone() for key, tensor in call.tensors.items()}
    with call.on_kernel_if_served():
        results = call()
    assert all((out.dtype, out.device) == (dtype, kernel_device) for out in results)
    assert_near(results, call.truth(), op.slack)
    assert_identical(call.tensors, untouched)


@cases([op for op in OPS if not op.is_random], lambda op: list(op.samples)[:2], simulated=False)
def test_default_path_has_gradients(op, name, kernel_device):
    call = Call(op, name, kernel_device)
    call.is_differentiated = True
    assert_near(call(), call.truth(), op.slack)


@pytest.mark.parametrize("relayout", RELAYOUTS)
@cases(WITH_KERNEL)
def test_strides_change_no_value(op, name, kernel_device, relayout):
    call = Call(op, name, kernel_device)
    tensors = {key: relayout(tensor) for key, tensor in call.tensors.items()}
    with on_backend(op.gpu):
        results = call(tensors)
    assert_near(results, call.truth(), op.slack)
    with mlfast.use_backend("reference"):
        for out, expected in zip(results, op(tensors, call.options), strict=False):
            assert out.is_contiguous() == expected.is_contiguous()


@cases(
    [op for op in WITH_KERNEL if op.name in ("conv2d_relu", "covariance", "eigh", "pca", "gibbs")]
)
def test_offsets_past_32_bits(op, name, kernel_device):
    call = Call(op, name, kernel_device)
    call.is_differentiated = False
    tensors = call.tensors | {key: call.tensors[key][:2] for key in batched_names(call.tensors)}
    first, near = next(iter(tensors.items()))
    far = near.new_empty_strided(near.shape, (2**31 + 1, *near.stride()[1:])).copy_(near)
    with on_backend(op.gpu):
        assert_near(call(tensors | {first: far}), call(tensors))
    del far
    torch.cuda.empty_cache()  # other test processes share the GPU


@cases(OPS)
def test_empty_batch(op, name, kernel_device):
    call = Call(op, name, kernel_device)
    empty = call.tensors | {key: call.tensors[key][:0] for key in batched_names(call.tensors)}
    shapes = [out.shape for out in op(empty, call.options)]
    assert shapes == [out[:0].shape for out in call.exact_cotangents]


@cases([op for op in WITH_KERNEL if not op.is_random])
def test_nan_stays_in_its_own_problem(op, name, kernel_device):
    call = Call(op, name, kernel_device)
    call.is_differentiated = False
    for tensors in (call.tensors, call.exact):
        next(iter(tensors.values())).view(-1)[0] = torch.nan
    with on_backend(op.gpu):
        assert_near(call(), call.truth(), op.slack)


@pytest.mark.parametrize("half", HALVES, ids=str)
@cases(WITH_KERNEL)
def test_half_precision(op, name, kernel_device, half):
    call = Call(op, name, kernel_device, half)
    call.is_differentiated = False
    with on_backend(op.gpu):
        results = call()
    assert all(out.dtype == half for out in results)
    assert_near(results, call.truth())


@pytest.mark.parametrize("half", HALVES, ids=str)
@cases(WITH_KERNEL)
def test_autocast_lowers_convolutions_alone(op, name, kernel_device, half):
    call = Call(op, name, kernel_device)
    call.is_differentiated = False
    if "residual" in call.tensors:  # as an earlier layer would give it
        call.tensors["residual"] = call.tensors["residual"].to(half)
    with torch.autocast(kernel_device.type, half), on_backend(op.gpu):
        results = call()
    assert all(out.dtype == (half if "conv" in op.name else torch.float32) for out in results)
    assert_near(results, call.truth(), op.slack)


@cases(WITH_KERNEL, lambda op: list(op.samples)[1:2])
def test_deterministic_mode_repeats_every_bit(op, name, kernel_device):
    call = Call(op, name, kernel_device)
    torch.use_deterministic_algorithms(True, warn_only=True)  # also fills new tensors with NaN
    try:
        with call.on_kernel_if_served():
            first, second = call(), call()
    finally:
        torch.use_deterministic_algorithms(False)
    assert_identical(first, second)
    assert_near(first, call.truth(), op.slack)


# Streams, graphs and threads


@cases(WITH_KERNEL, simulated=False)
def test_runs_on_the_current_stream(op, name, kernel_device):
    call = Call(op, name, kernel_device)
    late = {key: torch.ones_like(tensor) for key, tensor in call.tensors.items()}
    with torch.cuda.device(kernel_device), on_backend(op.gpu):
        call()  # compiles
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(_SLEEP_CYCLES)
            for key, tensor in late.items():
                tensor.copy_(call.tensors[key])
            results = call(late)
        torch.cuda.synchronize()
    assert_near(results, call.truth(), op.slack)


@cases(WITH_KERNEL, simulated=False)
def test_graph_replays_on_new_inputs(op, name, kernel_device):
    """Capture also fails if the op waits for the GPU."""
    call, other = Call(op, name, kernel_device), Call(op, name, kernel_device)
    with torch.cuda.device(kernel_device), on_backend(op.gpu):
        graph, results = capture(lambda: call(seed=None))
        for key, tensor in call.tensors.items():
            tensor.copy_(other.tensors[key])
        torch.manual_seed(2)
        expected = [call(seed=None) for _ in range(2)]
        torch.manual_seed(2)
        for eager in expected:
            graph.replay()
            assert_near(results, eager, op.slack)
    if op.is_random:
        assert not all(map(torch.equal, *expected))


@cases(WITH_KERNEL, simulated=False)
def test_concurrent_python_threads(op, name, kernel_device):
    calls = [Call(op, name, kernel_device) for _ in range(8)]

    def work(call):
        with mlfast.use_backend(op.gpu):
            return call()

    with on_backend(op.gpu), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, calls))
    assert_near(results, [call.truth() for call in calls], op.slack)


# Autograd and the compiler


@cases([op for op in WITH_KERNEL if op.name in ("eigh", "eigvalsh", "logm")])
def test_first_and_second_derivatives(op, name, kernel_device):
    call = Call(op, name, kernel_device, torch.float64)
    function, inputs = as_function(op, call.tensors, call.options), leaves(call.tensors).values()
    with on_backend(op.gpu):
        assert torch.autograd.gradcheck(function, tuple(inputs), fast_mode=True)
        assert torch.autograd.gradgradcheck(function, tuple(inputs), fast_mode=True)


@cases(WITH_KERNEL)
def test_opcheck_of_the_kernel_ops(op, name, kernel_device):
    call = Call(op, name, kernel_device)
    with on_backend(op.gpu):
        with KernelCalls() as recorder:
            call()
        recorder.opcheck()


@cases(WITH_KERNEL)
def test_compiles_whole_with_dynamic_shapes(op, name, kernel_device):
    torch.compiler.reset()
    compiled = torch.compile(op.__call__, fullgraph=True, dynamic=True, backend="aot_eager")
    call = Call(op, name, kernel_device)
    with mlfast.use_backend(op.gpu):
        torch.manual_seed(2)
        expected = call(seed=None)
    with on_backend(op.gpu):
        torch.manual_seed(2)
        assert_near(call(function=compiled, seed=None), expected, op.slack)


@cases([op for op in WITH_KERNEL if op.name in ("conv2d_relu", "eigh", "pca")], simulated=False)
def test_inductor_runs_the_kernels(op, name, kernel_device):
    torch.compiler.reset()
    call = Call(op, name, kernel_device)
    with on_backend(op.gpu):
        results = call(function=torch.compile(op.__call__, fullgraph=True))
    assert_near(results, call.truth(), op.slack)


@cases([op for op in OPS if not op.is_random], simulated=False)
def test_function_transforms(op, name, kernel_device):
    call = Call(op, name, kernel_device, torch.float64)
    inputs, tangents = tuple(call.exact.values()), tuple(map(torch.randn_like, call.exact.values()))
    function = as_function(op, call.exact, call.options)
    actual = torch.func.jvp(function, *moved((inputs, tangents), kernel_device))
    assert_near(actual, torch.func.jvp(function, inputs, tangents), op.slack)
