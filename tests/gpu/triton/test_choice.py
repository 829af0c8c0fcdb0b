"""Which convolutions go to Triton, and which to cuDNN."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mlfast import ops
from mlfast.ops.conv import cudnn
from mlfast.ops.conv.arguments import check_convolution, with_relu
from mlfast.ops.conv.reference import reference
from mlfast.ops.dispatch.plans import forget_plans
from mlfast.ops.precision import allows_tf32
from tests.accuracy import assert_near
from tests.backends import launches

FAST, SLOW = (1, 0), (2, 0)


def flags(**settings):
    return torch.backends.cudnn.flags(enabled=True, **settings)


def call(channels=3, filters=32, pool="max", stride=1, dtype=torch.float32, images=2):
    input = torch.randn(images, channels, 8, 8, dtype=dtype)
    weight = torch.randn(filters, channels, 3, 3, dtype=dtype, requires_grad=True)
    options = check_convolution(2, input, weight, None, stride, 1, 1, 1)
    return (input, weight, None, None), with_relu(options, input, weight, None, pool, 2)


@pytest.fixture(autouse=True)
def _nothing_timed_and_small_layers(monkeypatch):
    monkeypatch.setattr(cudnn, "_FEWEST_SUMS", 2 * 32 * 8 * 8)
    monkeypatch.setattr(cudnn, "_timed", {})
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def clock(monkeypatch):
    """Runs each trial, and gives it the next (device, host) times that the test has put here."""
    times = []

    def measure(work, _):
        work()
        return cudnn.Times(*times.pop(0))

    monkeypatch.setattr(cudnn, "measure", measure)
    return times


def wins(tensors, options, ours=reference):
    verdict = cudnn.triton_wins(ours, reference, tensors, options)
    return verdict() if callable(verdict) else verdict


@pytest.mark.parametrize(
    ("layer", "allow_tf32", "expected"),
    [
        ({}, False, True),
        ({"channels": 64, "filters": 64}, True, True),
        ({"channels": 64, "filters": 64}, False, False),
        ({"channels": 64, "filters": 64, "dtype": torch.bfloat16}, False, True),
        ({"channels": 128}, True, False),
        ({"filters": 128}, True, False),
        ({"channels": 24}, True, False),
        ({"images": 1}, True, False),
        ({"pool": None}, True, False),
        ({"stride": 2}, True, False),
    ],
)
def test_fixed_rule(layer, allow_tf32, expected):
    with flags(allow_tf32=allow_tf32):
        assert wins(*call(**layer)) == expected


def test_tf32_follows_both_of_torchs_switches():
    for allowed in (False, True):
        with flags(allow_tf32=allowed):
            assert allows_tf32() == allowed
    for precision in ("ieee", "tf32"):  # ends on the default
        torch.backends.cudnn.conv.fp32_precision = precision
        assert allows_tf32() == (precision == "tf32")


def test_nvidias_variable_overrules_torchs_switches(monkeypatch):
    with flags(allow_tf32=True):
        for value, allowed in (("0", False), ("1", True)):
            monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", value)
            assert allows_tf32() == wins(*call(64, 64)) == allowed


def test_benchmark_times_each_case_once_and_overrules_the_rule(clock):
    narrow, wide = call(), call(filters=128)
    clock += [SLOW, FAST, FAST, SLOW, FAST, SLOW]
    with flags(benchmark=True):
        assert [wins(*case) for case in (narrow, wide, narrow, wide)] == [False, True] * 2
        with torch.no_grad():  # inference is a case of its own
            assert wins(*narrow)
    assert not clock
    assert not wins(*wide)


def test_the_hosts_time_counts_except_in_a_graph(clock, monkeypatch):
    clock += [(1, 9), (2, 3)]
    with flags(benchmark=True):
        assert not wins(*call(filters=128))
        monkeypatch.setattr(cudnn, "is_readable", lambda _: False)
        assert wins(*call(filters=128))
        assert not wins(*call(filters=256))  # cannot be timed now, and so follows the rule


def test_nothing_is_timed_in_deterministic_mode(clock):
    clock += [SLOW, FAST]
    with flags(benchmark=True, deterministic=True):
        assert wins(*call())
    with flags(benchmark=True):
        torch.use_deterministic_algorithms(True)
        try:
            assert wins(*call())
        finally:
            torch.use_deterministic_algorithms(False)
    assert clock == [SLOW, FAST]


def test_compiled_code_follows_the_rule(clock):
    def if_triton_wins(input, weight):
        options = check_convolution(2, input, weight, None, 1, 1, 1, 1)
        options = with_relu(options, input, weight, None, "max", 2)
        return input * wins((input, weight, None, None), options)

    compiled = torch.compile(if_triton_wins, fullgraph=True, dynamic=True, backend="eager")
    with flags(benchmark=True, allow_tf32=True):
        for channels, expected in ((16, True), (20, False)):
            assert compiled(*call(channels)[0][:2]).any() == expected


def test_a_path_that_runs_out_of_memory_loses(clock):
    def too_large(*_):
        raise torch.OutOfMemoryError

    clock += [SLOW]
    with flags(benchmark=True):
        assert not wins(*call(), too_large)


def test_trials_leave_no_trace(clock):
    (input, weight, *_), options = call()
    hook_calls, state = [], torch.get_rng_state()
    weight.register_hook(hook_calls.append)
    clock += [FAST, SLOW]

    def layer(input, weight):
        assert wins((input, weight, None, None), options)
        return reference(input, weight, None, None, options)

    with flags(benchmark=True):
        checkpoint(layer, input, weight, use_reentrant=False).sum().backward()
    assert not clock
    assert len(hook_calls) == 1
    assert torch.equal(weight.grad, hook_calls[0])
    assert torch.equal(torch.get_rng_state(), state)


def test_trials_keep_autograd_on_the_thread_that_plans(clock):
    seen = []

    def convolve(*arguments):
        seen.append(torch.autograd.is_multithreading_enabled())
        return reference(*arguments)

    clock += [FAST, SLOW]
    with flags(benchmark=True):
        assert wins(*call(), convolve)
    assert seen == [False]
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.gpu
def test_rule_and_race_on_a_gpu():
    input, weight = (
        torch.randn(16, 3, 32, 32, device="cuda"),
        torch.randn(32, 3, 3, 3, device="cuda"),
    )
    ops.conv2d_relu(input, weight, pool="max")  # the kernels' trial
    with flags(allow_tf32=False), launches("triton") as kernels:
        ops.conv2d_relu(input, weight)
        assert not kernels
        expected = ops.conv2d_relu(input, weight, pool="max")
        assert kernels == ["convolve_tile"]
    with flags(allow_tf32=False, benchmark=True):
        assert_near(ops.conv2d_relu(input, weight.requires_grad_(), pool="max"), expected)
    assert len(cudnn._timed) == 1
