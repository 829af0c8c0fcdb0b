"""Records a function's launches once, on tensors without data, as a CUDA graph does.

Working out views, tiles and jobs in Python takes longer than many whole convolutions. A recording
only fills in addresses. It may be one kernel or a whole network.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from mlfast.kernels.cpu.arena import Lifetime, lay_out
from mlfast.kernels.cpu.job import Job, Place
from mlfast.kernels.cpu.memory import new_result, with_huge_pages
from mlfast.kernels.cpu.program import ABSOLUTE, ARENA, FIRST_TENSOR, Program


class Recorder:
    """Collects the launches of one program."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.temporaries: set[UntypedStorage] = set()

    def program(self, tensors: list[Tensor]) -> Program:
        """Place `tensors` at bases of their own, and all other temporaries in the arena."""
        places = {t.untyped_storage(): (base, 0) for base, t in enumerate(tensors, FIRST_TENSOR)}
        lifetimes = dict[UntypedStorage, Lifetime]()
        for index, job in enumerate(self.jobs):
            for storage in (tensor.untyped_storage() for tensor in job.tensors):
                if storage in self.temporaries and storage not in places:
                    first = lifetimes[storage].first if storage in lifetimes else index
                    lifetimes[storage] = Lifetime(first, index, storage.nbytes())
        offsets, arena_bytes = lay_out(list(lifetimes.values()))
        places |= {storage: (ARENA, at) for storage, at in zip(lifetimes, offsets, strict=True)}

        def locate(tensor: Tensor) -> Place:
            if not tensor.is_meta or tensor.numel() == 0:
                return ABSOLUTE, tensor.data_ptr()  # a constant, which the job keeps alive
            base, offset = places[tensor.untyped_storage()]  # fails for the result of a torch op
            return base, offset + int(tensor.storage_offset()) * tensor.itemsize

        for job in self.jobs:
            job.place([locate(tensor) for tensor in job.tensors])
        return Program(self.jobs, arena_bytes)


class _Current(threading.local):
    recorder: Recorder | None = None


current = _Current()


@contextlib.contextmanager
def recording_into(recorder: Recorder | None) -> Iterator[None]:
    """With None, launches run at once even within a recording. So constants are worked out."""
    previous, current.recorder = current.recorder, recorder
    try:
        yield
    finally:
        current.recorder = previous


@contextlib.contextmanager
def labelled(label: str) -> Iterator[None]:
    """Give a label to the jobs that are recorded meanwhile."""
    jobs = current.recorder.jobs if current.recorder else []
    first = len(jobs)
    yield
    for job in jobs[first:]:
        job.label = label


def temporary(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, for memory that launches fill. A recorded function may return it."""
    if current.recorder is None:
        return with_huge_pages(like.new_empty(shape, dtype=dtype))
    tensor = torch.empty(shape, dtype=dtype or like.dtype, device="meta")
    current.recorder.temporaries.add(tensor.untyped_storage())
    return tensor


def stand_in(argument: Any) -> Any:
    """A tensor of the same layout, without data. Anything else stands for itself."""
    if not isinstance(argument, Tensor):
        return argument
    return torch.empty_strided(
        argument.shape, argument.stride(), dtype=argument.dtype, device="meta"
    )


class Recording:
    """Does what `function` does, for arguments with the layouts and options of these.

    The function may only take views, make a `temporary` and `launch`. It returns None, a tensor or
    a tuple of tensors, each of which covers one temporary. Each call gets new ones.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        recorder, stand_ins = Recorder(), list(map(stand_in, arguments))
        with recording_into(recorder):
            returned = function(*stand_ins)
        self._is_single = isinstance(returned, Tensor)
        results = [returned] if self._is_single else list(returned or ())
        assert all(result.nbytes == result.untyped_storage().nbytes() for result in results)
        self._positions = [at for at, value in enumerate(stand_ins) if isinstance(value, Tensor)]
        self._layouts = [(result.shape, result.stride(), result.dtype) for result in results]
        self.program = recorder.program([stand_ins[at] for at in self._positions] + results)

    def __call__(self, *arguments: Any) -> Any:
        results = [new_result(*layout) for layout in self._layouts]
        addresses = [arguments[position].data_ptr() for position in self._positions]
        self.program.run(addresses + [result.data_ptr() for result in results])
        return results[0] if self._is_single else tuple(results)
