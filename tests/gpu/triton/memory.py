"""Watches the interpreter's loads and stores, which would otherwise go anywhere unnoticed."""

import contextlib
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder


@dataclass
class Program:
    """The addresses of each of its loads and stores."""

    reads: list = field(default_factory=list)
    writes: list = field(default_factory=list)


@contextlib.contextmanager
def watched_memory(after_launch):
    """Call `after_launch(kernel's name, its tensors, its programs)`."""
    builder, run, programs = interpreter_builder, InterpretedFunction.run, []
    start, load, store = (
        builder.set_grid_idx,
        builder.create_masked_load,
        builder.create_masked_store,
    )

    def spy_start(*index):
        programs.append(Program())
        start(*index)

    def spy_load(pointers, mask, *rest, **options):
        programs[-1].reads.append(pointers.data[mask.data.astype(bool)])
        return load(pointers, mask, *rest, **options)

    def spy_store(pointers, values, mask, *rest, **options):
        programs[-1].writes.append(pointers.data[mask.data.astype(bool)])
        return store(pointers, values, mask, *rest, **options)

    def spy_run(kernel, *arguments, **options):
        programs.clear()
        with np.errstate(all="ignore"):
            run(kernel, *arguments, **options)
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        after_launch(kernel.fn.__name__, tensors, list(programs))

    spies = {
        "set_grid_idx": spy_start,
        "create_masked_load": spy_load,
        "create_masked_store": spy_store,
    }
    with (
        mock.patch.multiple(builder, **spies),
        mock.patch.object(InterpretedFunction, "run", spy_run),
    ):
        yield


def joined(accesses):
    return np.concatenate([np.empty(0, np.uint64), *accesses])


def _extent(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()


def _check(kernel, tensors, programs):
    extents = [_extent(tensor) for tensor in tensors if tensor.numel()]
    for program in programs:
        for addresses in program.reads + program.writes:
            if addresses.size:
                low, high = addresses.min(), addresses.max()
                is_inside = any(first <= low and high <= last for first, last in extents)
                assert is_inside, f"{kernel} goes outside its tensors"
    if kernel != "run_chains":  # its programs wait for each other, which has a test of its own
        written = joined(addresses for program in programs for addresses in program.writes)
        assert len(np.unique(written)) == len(written), f"{kernel} writes an element twice"


def checked_memory():
    """Require that each access stays within one argument, and that no element is written twice."""
    return watched_memory(_check)
