"""Plans a sequence of launches once for each shape, as a CUDA graph does.

Working out views, tiles and jobs in Python takes a few hundred microseconds, which is as long as
many whole convolutions. A replay only fills in addresses.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from mlfast.kernels.cpu.memory import Workspace, round_up, with_huge_pages
from mlfast.kernels.cpu.target import CACHE_LINE
from mlfast.kernels.cpu.threads import Job, recording

Function = TypeVar("Function", bound=Callable[..., None])

_MOST_PROGRAMS = 512  # for each function

_temporary_memory = Workspace()


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Recorder:
    """Locates tensors as (base, byte offset). Base 0 is the temporaries, the rest arguments."""

    def __init__(self) -> None:
        self.places: dict[torch.UntypedStorage, tuple[int, int]] = {}
        self.bases, self.temporary_bytes = 1, 0
        self.steps: list[tuple[Job, list[tuple[int, int]]]] = []

    def stand_in(self, argument: Any) -> Any:
        if not isinstance(argument, _Layout):
            return argument
        tensor = torch.empty_strided(*argument[:2], dtype=argument.dtype, device="meta")
        self.places[tensor.untyped_storage()] = self.bases, 0
        self.bases += 1
        return tensor

    def add_temporary(self, tensor: Tensor) -> None:
        self.places[tensor.untyped_storage()] = 0, self.temporary_bytes
        self.temporary_bytes += round_up(tensor.nbytes, CACHE_LINE)

    def add_job(self, job: Job, tensors: list[Tensor]) -> None:
        self.steps.append((job, [self._locate(tensor) for tensor in tensors]))

    def _locate(self, tensor: Tensor) -> tuple[int, int]:
        if tensor.numel() == 0:
            return 0, 0
        base, offset = self.places[tensor.untyped_storage()]  # fails for the result of a torch op
        return base, offset + int(tensor.storage_offset()) * tensor.itemsize


def temporary(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty`, for memory that the launches of a `replayed` function share."""
    tensor = like.new_empty(shape, dtype=dtype)
    if recording.recorder is None:
        return with_huge_pages(tensor)
    recording.recorder.add_temporary(tensor)
    return tensor


def replayed(function: Function) -> Function:
    """Run `function` once per set of layouts, on tensors without data, and replay its launches.

    It may only take views, make a `temporary` and `launch`. Its arguments are positional, and those
    that are not tensors are hashable.
    """

    @functools.lru_cache(_MOST_PROGRAMS)
    def record(threads: int, *arguments: Any) -> _Recorder:
        recording.recorder = recorder = _Recorder()
        try:
            function(*map(recorder.stand_in, arguments))
        finally:
            recording.recorder = None
        return recorder

    @functools.wraps(function)
    def replay(*arguments: Any) -> None:
        key, bases = list(arguments), [0]
        for index, argument in enumerate(arguments):
            if isinstance(argument, Tensor):
                key[index] = _Layout(argument.shape, argument.stride(), argument.dtype)
                bases.append(argument.data_ptr())
        program = record(torch.get_num_threads(), *key)
        temporaries = _temporary_memory.take(program.temporary_bytes)
        bases[0] = temporaries.data_ptr()
        for job, places in program.steps:
            job.run([bases[base] + offset for base, offset in places])
        _temporary_memory.give_back(temporaries)

    return cast(Function, replay)
