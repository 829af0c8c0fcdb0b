"""Every private name of torch that mlfast uses. Check these first on a new version of torch."""

import functools
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DispatchKey, DispatchKeySet
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass

__all__ = ["is_traceable_wrapper_subclass", "suggest_memory_format"]

without_dispatch_modes = _disable_current_modes
#: Within this, a view of a new tensor does not count as a view, and so may be changed in place.
without_view_tracking = torch._C._AutoDispatchBelowADInplaceOrView
count_dispatch_modes = torch._C._len_torch_dispatch_stack
has_function_transforms = torch._C._are_functorch_transforms_active
assert_when_run = torch._assert_async


def constant_when_compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its slow import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _read_export_flag() -> bool:
    return torch.compiler._is_exporting_flag  # type: ignore[attr-defined]


# In torch 2.11, the public function is also true under torch.compile.
_HAS_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
is_exporting = _read_export_flag if _HAS_FLAG else torch.compiler.is_exporting


def is_transformed() -> bool:
    """Whether something is at work that needs standard operators.

    A custom op's derivative is lost on torch.func and forward-mode AD, in part silently.
    """
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or is_exporting()
        or torch.jit.is_tracing()
    )


def keep_gpu_busy(cycles: int) -> None:
    """Queue a kernel that does nothing for so long."""
    torch.cuda._sleep(cycles)


# The dispatcher


def _bits(*keys: DispatchKey) -> int:
    return functools.reduce(operator.or_, (DispatchKeySet(key).raw_repr() for key in keys))


# Inference mode drops the keys of autograd. A mode, a transform, a subclass, another device or a
# lazy negation adds one.
_TENSOR, _THREAD = _bits(DispatchKey.CPU, DispatchKey.AutocastCPU), _bits(DispatchKey.BackendSelect)
_PLAIN_TENSORS = {_TENSOR, _TENSOR | _bits(DispatchKey.ADInplaceOrView, DispatchKey.AutogradCPU)}
_PLAIN_THREADS = {_THREAD, _THREAD | _bits(DispatchKey.ADInplaceOrView)}


def dispatch_keys(tensor: Tensor) -> int:
    """One number for a tensor's kind of device, layout, lazy negation and the like."""
    return torch._C._dispatch_keys(tensor).raw_repr()


def dispatch_state() -> Hashable:
    """This thread's modes, autocast and profiler."""
    return (
        torch._C._dispatch_tls_local_include_set().raw_repr(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        torch._C._is_torch_function_mode_enabled(),
        torch.autograd._profiler_enabled(),
    )


def is_plain_cpu_call(tensors: list[Tensor]) -> bool:
    """Whether the dispatcher would do nothing for these tensors but reach the CPU's kernel."""
    return (
        torch._C._dispatch_tls_local_include_set().raw_repr() in _PLAIN_THREADS
        and not torch.overrides.has_torch_function(tensors)
        and set(map(dispatch_keys, tensors)) <= _PLAIN_TENSORS
    )


def version(tensor: Tensor) -> int:
    """How often autograd has seen it change in place."""
    return tensor._version


def keeps_graph() -> bool:
    """Whether the backward pass that is running retains its graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_profiling() -> bool:
    """Whether torch's profiler is recording this thread."""
    return torch.autograd._profiler_enabled()


# Memory

copy_on_write = torch._lazy_clone
#: Unlike `data_ptr`, this does not count as a write to memory that is shared copy on write.
storage_address = torch._C._data_address  # type: ignore[attr-defined]


def _count_holders(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return tensor._use_count(), torch._C._storage_Use_Count(storage._cdata)


def has_aliases(tensor: Tensor) -> bool:
    """Whether anything else holds this tensor or its memory, such as a view or a DLPack capsule."""
    return _count_holders(tensor) != _count_holders(torch.empty(1, device="cpu"))


def layout_check(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """A quick test that they keep their types, sizes and strides, and the thread its modes."""
    guards: Any = torch._C._dynamo.guards
    same = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return functools.partial(same.check, *tensors)


# Modules

WrappedHook = torch_module._WrappedHook
#: `Module.compile` leaves a function in this attribute that calls the module it was made for.
COMPILED_CALL = "_compiled_call_impl"
BUFFERS = "_buffers"


def has_global_hooks() -> bool:
    """Whether some hook watches every module."""
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook watches this module's calls."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def named_layers(sequential: nn.Module) -> dict[str, Any]:
    """Its children by name. `named_children` would skip a repeated one."""
    return sequential._modules


def compiled_original(module: nn.Module) -> nn.Module | None:
    """What `torch.compile` made this module of, if it did."""
    return dict(module._modules.items()).get("_orig_mod")  # a scripted module's have no `get`


def has_own_convolution(kind: Any, stock: Any) -> bool:
    """Whether this subclass of a stock convolution overrides the method that calls torch's op."""
    return kind._conv_forward is not stock._conv_forward


def check_norm_input(norm: Any, input: Tensor) -> None:
    """Refuse a rank that this stock BatchNorm refuses."""
    norm._check_input_dim(input)


def padding_widths(conv: Any) -> list[int]:
    """A convolution module's padding, as `F.pad` takes it."""
    return conv._reversed_padding_repeated_twice


# Optimisers

fused_adam, add_to_each = torch._fused_adam_, torch._foreach_add_


def is_step_watched(optimizer: Any) -> bool:
    """Whether skipping the optimiser's `step` could be noticed, other than by a scheduler."""
    is_patched = "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")
    return is_patched or bool(
        _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
    )


def note_step(optimizer: Any) -> None:
    """Tell a scheduler, which would otherwise warn, that the weights were updated."""
    optimizer._opt_called = True


def has_gradient_hooks(parameter: Tensor) -> bool:
    """Whether a hook watches this tensor's gradient."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


# The compiler

#: Calls that end up in captured graphs, and change nothing.
IDLE_CALLS = torch._C._log_api_usage_once, torch._C._are_functorch_transforms_active
pad = torch._C._nn.pad  # what `F.pad` is in a captured graph


#: A number that changes with every change to a dict.
dict_version = torch._C._dynamo.guards.dict_version


def is_captured_checkpoint(node: torch.fx.Node) -> bool:
    """Whether it stands for a call of `torch.utils.checkpoint`."""
    return node.target is torch.ops.higher_order.tag_activation_checkpoint


def checkpoint_context(body: torch.fx.GraphModule) -> Any:
    """The `context_fn` of a captured checkpoint, if it has one."""
    return body.meta.get("_checkpoint_context_fn")


def size_hint(size: Any) -> int:
    """A size's value in the call that was captured, or 0 if it depends on data. Adds no guard."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def is_module_state(placeholder: torch.fx.Node) -> bool:
    """Whether an input of a captured graph is a parameter or a buffer."""
    return "_dynamo_static_input_type" in placeholder.meta.get("tensor_dict", ())


def source_name(placeholder: torch.fx.Node) -> str:
    """The expression that fetches an input of a captured graph."""
    return placeholder.meta["grapharg"].source.name


def was_written(example: Any) -> bool:
    """Whether a captured graph changes this example value, or a view of it, in place."""
    return isinstance(example, Tensor) and not example.is_inference() and example._version > 0


_idle_thread = ThreadPoolExecutor(1)  # which starts with its first task, and lasts until exit


def _keep_stand_in_for_cuda() -> None:
    """Without a GPU, torch 2.11 keeps a stand-in for one in the first thread that captures a graph.

    A capture after that thread has ended would crash. So give it a thread that stays.
    """

    if torch.__version__ < "2.14" and not torch.cuda.is_available():
        _idle_thread.submit(torch._C._ensureCUDADeviceGuardSet).result()


@functools.cache
def compiler_settings(**settings: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that changes these settings of torch's graph capture during each call.

    In torch 2.11 all threads share them. So the undoings form one stack, and whichever call ends
    last restores what the first one found.
    """
    _keep_stand_in_for_cuda()
    config: Any = torch._dynamo.config
    lock, shared = threading.Lock(), list[Callable[[], None]]()
    is_per_thread = isinstance(config._config["suppress_errors"].user_override, ContextVar)
    change = config._make_closure_patcher(**settings)

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        undoings = [] if is_per_thread else shared
        with lock:
            undoings.append(change())
        try:
            return function(*arguments)
        finally:
            with lock:
                undoings.pop()()

    return lambda function: functools.partial(call, function)


def forget_graphs(code: Any) -> None:
    """Drop all that torch.compile keeps for one code object."""
    torch._C._dynamo.eval_frame.reset_code(code)


def is_capture_failure(error: Exception) -> bool:
    """Whether torch.compile raised this because it cannot follow the code, and ran none of it."""
    errors = torch._dynamo.exc
    is_refusal = isinstance(error, (errors.TorchDynamoException, errors.FailOnRecompileLimitHit))
    return is_refusal and not isinstance(error, errors.BackendCompilerFailed)


# Function transforms


def derivative_transforms() -> list[str]:
    """The derivatives that torch.func is taking, outermost first, each "Grad" or "Jvp"."""
    names = [level.key().name for level in torch._C._functorch.get_interpreter_stack() or ()]
    return [name for name in names if name in ("Grad", "Jvp")]
