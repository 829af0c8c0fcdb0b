"""What every op promises, on every back end."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.data import DataLoader

import mlfast
from tests.accuracy import assert_identical, assert_near
from tests.backends import launches, on_backend, thread_count
from tests.ops.calls import (
    DIFFERENTIABLE,
    RELAYOUTS,
    KernelCalls,
    as_function,
    batched_names,
    doubled,
    each,
    each_sample,
    gradients,
    leaves,
    make,
    run,
    values_and_gradients,
)
from tests.ops.samples import OPS

# Values


@each_sample(OPS)
def test_values_match_float64(op, name, dtype, backend):
    tensors, options = make(op, name, dtype)
    untouched = {key: tensor.clone() for key, tensor in tensors.items()}
    outputs = run(op, tensors, options)
    if op.oracle is None:
        with mlfast.use_backend("reference"):
            expected = run(op, doubled(tensors), options)
    else:
        expected = op.oracle(**doubled(tensors), **options)
    assert_near(outputs, (expected,) if isinstance(expected, torch.Tensor) else expected, op.slack)
    assert all(out.dtype == dtype for out in outputs)
    assert_identical(tensors, untouched)


@each_sample(DIFFERENTIABLE)
def test_gradients_match_float64(op, name, dtype, backend):
    tensors, options = make(op, name, dtype, grad=True)
    exact = leaves(doubled(tensors))
    expected = op.oracle(**exact, **options)
    expected = (expected,) if isinstance(expected, torch.Tensor) else expected
    cotangents = [torch.randn(out.shape) for out in expected]
    if op.ambiguous:
        cotangents[0][op.ambiguous(**exact, **options)] = 0
    actual = gradients(op(tensors, options), tensors, cotangents)
    assert_near(actual, gradients(expected, exact, cotangents), op.slack)


@pytest.mark.kernel
@pytest.mark.parametrize("relayout", RELAYOUTS)
@each_sample(OPS)
def test_strides_change_no_value(op, name, relayout):
    tensors, options = make(op, name, grad=True)
    moved = {
        key: relayout(t.detach()).requires_grad_(t.requires_grad) for key, t in tensors.items()
    }
    with on_backend("numba"):
        assert_near(
            values_and_gradients(op, moved, options),
            values_and_gradients(op, tensors, options),
            op.slack,
        )
        outputs = run(op, moved, options)
    with on_backend("reference"):
        for out, expected in zip(outputs, run(op, moved, options), strict=True):
            assert out.is_contiguous() == expected.is_contiguous()


@each(OPS)
def test_lazily_negated_inputs(op):
    tensors, options = make(op, grad=True)
    negated = leaves({key: torch._neg_view(-t.detach()) for key, t in tensors.items()})
    with on_backend("numba"):
        assert_near(
            values_and_gradients(op, negated, options), values_and_gradients(op, tensors, options)
        )


@each(DIFFERENTIABLE)
def test_results_may_be_changed_in_place(op, backend):
    for out in op(*make(op, grad=True)):
        assert out.mul_(2).requires_grad


@each(OPS)
def test_offsets_past_32_bits(op, backend):
    tensors, options = make(op, dtype=torch.float32)
    first = next(iter(tensors))
    tensors |= {key: tensors[key][:2] for key in batched_names(tensors)}
    near = tensors[first]
    try:
        far = torch.empty_strided(near.shape, (2**31 + 1, *near.stride()[1:]))  # never paged in
    except RuntimeError:
        pytest.skip("cannot reserve 8 GiB of address space")
    assert_near(run(op, tensors | {first: far.copy_(near)}, options), run(op, tensors, options))


@each(OPS)
def test_empty_batch(op):
    tensors, options = make(op, grad=True)
    full = op(tensors, options)
    tensors |= {key: tensors[key][:0] for key in batched_names(tensors)}
    with mlfast.use_backend("numba"):
        outputs = values_and_gradients(op, tensors, options)
    assert [out.shape for out in outputs[: len(full)]] == [out[:0].shape for out in full]


@each(DIFFERENTIABLE)
def test_nan_stays_in_its_own_problem(op, backend):
    tensors, options = make(op)
    clean = op(tensors, options)
    next(iter(tensors.values())).view(-1)[0] = torch.nan
    outputs = op(tensors, options)
    with mlfast.use_backend("reference"):
        assert_near(outputs, op(tensors, options), op.slack)
    outputs, clean = ([out.movedim(op.problem_axis, 0) for out in x] for x in (outputs, clean))
    assert all(out[0].isnan().any() for out in outputs)
    assert_identical([out[1:] for out in outputs], [out[1:] for out in clean])


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@each(OPS)
def test_half_precision(op, half):
    tensors, options = make(op, dtype=half)
    if op.is_symmetric:
        assert all(torch.equal(t, t.mT) for t in tensors.values())
    outputs = run(op, tensors, options)
    assert all(out.dtype == half for out in outputs)
    assert_near(outputs, run(op, doubled(tensors), options))


@each([op for op in OPS if not op.name.startswith(("conv", "linear"))])
def test_statistics_ignore_autocast(op, backend):
    tensors, options = make(op, dtype=torch.float32, grad=True)
    expected = run(op, tensors, options)
    with torch.autocast("cpu"):
        assert_identical(run(op, tensors, options), expected)


# Autograd and the compiler


@each(DIFFERENTIABLE)
def test_first_and_second_derivatives(op, backend):
    tensors, options = make(op, grad=True)
    function, inputs = as_function(op, tensors, options), tuple(tensors.values())
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@each(OPS)
def test_opcheck_of_the_public_op(op):
    tensors, options = make(op, grad=True)
    overload = getattr(torch.ops.mlfast, op.name).default
    arguments = tensors | options
    positional = [
        arguments.pop(spec.name, spec.default_value)
        for spec in overload._schema.arguments
        if not spec.kwarg_only
    ]
    torch.library.opcheck(overload, tuple(positional), arguments)
    assert_identical(
        run(op, tensors, options, namespace=torch.ops.mlfast), run(op, tensors, options)
    )


@each(OPS)
def test_opcheck_of_the_kernel_ops(op):
    tensors, options = make(op, grad=True)
    with mlfast.use_backend("numba"), KernelCalls() as recorder:
        values_and_gradients(op, tensors, options)
    recorder.opcheck()


@each(OPS)
@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("numba", marks=pytest.mark.kernel),
        pytest.param("reference", marks=pytest.mark.slow),
    ],
    indirect=True,
)
def test_compiles_whole_with_dynamic_shapes(op, backend):
    torch.compiler.reset()
    compiled = torch.compile(op.__call__, fullgraph=True, dynamic=True, backend="aot_eager")
    for name in list(op.samples)[:3]:
        tensors, options = make(op, name, grad=True)
        actual = values_and_gradients(op, tensors, options, compiled)
        assert_near(actual, values_and_gradients(op, tensors, options), op.slack)


@pytest.mark.slow
def test_inductor_runs_the_kernels():
    torch.compiler.reset()
    samples = [make(op, dtype=torch.float32, grad=True) for op in DIFFERENTIABLE]

    def total():
        return sum(
            out.sin().sum() for op, s in zip(DIFFERENTIABLE, samples, strict=True) for out in op(*s)
        )

    inputs = [t for tensors, _ in samples for t in tensors.values() if t.requires_grad]
    with on_backend("numba"):
        actual = torch.autograd.grad(torch.compile(total, fullgraph=True)(), inputs)
    assert_near(actual, torch.autograd.grad(total(), inputs), max(op.slack for op in OPS))


@each(OPS)
def test_inference_mode(op, backend):
    tensors, options = make(op, grad=True)
    expected = run(op, tensors, options)
    with torch.inference_mode():
        assert_near(run(op, tensors, options), expected)


@each(OPS)
def test_meta_tensors_give_shapes(op):
    tensors, options = make(op)
    outputs = op({key: tensor.to("meta") for key, tensor in tensors.items()}, options)
    assert [out.shape for out in outputs] == [out.shape for out in op(tensors, options)]


@each(OPS)
def test_export_gives_standard_operators(op):
    tensors, options = make(op, list(op.samples)[1])

    class Module(torch.nn.Module):
        def forward(self, tensors):
            return op(tensors, options)

    program = torch.export.export(Module(), (tensors,))
    assert not [node for node in program.graph.nodes if "mlfast" in str(node.target)]
    torch.manual_seed(1)
    assert_near(program.module()(tensors), run(op, tensors, options), op.slack)


@each(OPS)
def test_export_leaves_the_batch_size_open(op):
    tensors, options = make(op, dtype=torch.float32)

    class Model(torch.nn.Module):
        def forward(self, tensors):
            return op(tensors, options)

    batch, batched = torch.export.Dim("batch"), batched_names(tensors)
    shapes = {key: {0: batch} if key in batched else None for key in tensors}
    exported = torch.export.export(Model(), (tensors,), dynamic_shapes=(shapes,)).module()
    tensors |= {key: torch.cat([tensors[key]] * 7) for key in batched}
    torch.manual_seed(1)
    assert_near(exported(tensors), run(op, tensors, options), op.slack)


@each(DIFFERENTIABLE)
def test_function_transforms(op):
    tensors, options = make(op)
    function, inputs = as_function(op, tensors, options), tuple(tensors.values())
    tangents = tuple(map(torch.randn_like, inputs))
    expected = torch.autograd.functional.jvp(function, inputs, tangents)
    assert_near(torch.func.jvp(function, inputs, tangents), expected, op.slack)
    with forward_ad.dual_level():
        duals = function(*map(forward_ad.make_dual, inputs, tangents))
        assert_near([forward_ad.unpack_dual(dual).tangent for dual in duals], expected[1], op.slack)

    cotangents = tuple(map(torch.randn_like, expected[0]))
    _, pulled_back = torch.autograd.functional.vjp(function, inputs, cotangents)
    assert_near(torch.func.vjp(function, *inputs)[1](cotangents), pulled_back, op.slack)

    others = tuple(make(op)[0].values())
    mapped = torch.vmap(function)(*map(torch.stack, zip(inputs, others, strict=True)))
    assert_near(
        mapped, map(torch.stack, zip(expected[0], function(*others), strict=True)), op.slack
    )


@each_sample(DIFFERENTIABLE)
def test_sees_writes_that_leave_the_version_unchanged(op, name, backend):
    (tensors, options), (others, _) = make(op, name), make(op, name)
    op(tensors, options)
    for key, tensor in tensors.items():
        tensor.data.copy_(others[key])
    assert_identical(op(tensors, options), op(others, options))


# Threads and processes


@pytest.mark.kernel
@each_sample(OPS)
def test_thread_count_changes_no_bit(op, name):
    tensors, options = make(op, name, torch.float32, grad=True)
    with on_backend("numba"), KernelCalls() as recorder:
        values_and_gradients(op, tensors, options)
    for function, args in recorder.calls:
        with thread_count(1):
            expected = function(*args)
        with thread_count(3):
            assert_identical(function(*args), expected)


@each(DIFFERENTIABLE)
def test_concurrent_python_threads(op):
    samples = [make(op, name, torch.float32) for name in op.samples] * 4

    def work(sample):
        with mlfast.use_backend("numba"):
            return op(*sample)

    with ThreadPoolExecutor(8) as pool, launches() as names:
        results = list(pool.map(work, samples))
    assert len(names) >= len(samples)
    assert_near(results, map(work, samples), op.slack)


@each(OPS)
def test_forked_loader_workers(op):
    tensors, options = make(op, list(op.samples)[2], torch.float32)

    def work(_):
        with on_backend("numba"):
            return run(op, tensors, options)

    with thread_count(2):
        expected = work(None)  # the parent's pool now has threads, which a fork does not copy
        loader = DataLoader(
            range(2), num_workers=2, collate_fn=work, multiprocessing_context="fork", timeout=120
        )
        assert_near(list(loader), [expected] * 2, op.slack)


# Reporting


@each(OPS)
def test_choice_is_logged(op, backend, caplog):
    with caplog.at_level(logging.DEBUG, "mlfast"):
        op(*make(op))
    assert caplog.messages
    assert all(f": {backend}" in message for message in caplog.messages)


@each(OPS)
def test_profiler_sees_the_kernel_ops(op):
    with on_backend("numba"), torch.profiler.profile() as profile:
        op(*make(op))
    assert any(event.name.startswith("mlfast::_") for event in profile.events())


@each(OPS)
def test_errors_name_the_argument(op):
    tensors, options = make(op)
    for key, tensor in tensors.items():
        for wrong in (tensor.numpy(), tensor.to_sparse(), tensor.flatten()[0]):
            with pytest.raises((TypeError, ValueError), match=f"^{key} must .*, got "):
                getattr(mlfast.ops, op.name)(**tensors | {key: wrong}, **options)
