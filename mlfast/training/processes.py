"""The processes that train one model together, under `torchrun`."""

import atexit
import os
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

Value = TypeVar("Value")


@dataclass(frozen=True)
class Processes:
    """This process's place among them. All must make the same calls, in the same order."""

    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        """Whether this is the process that reports and writes files."""
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Return each process's `value`."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def agree(self, value: Value) -> Value:
        """Return the first process's `value`."""
        values = [value]
        if self.count > 1:
            dist.broadcast_object_list(values, 0)
        return values[0]

    def add_up(self, tensors: list[Tensor], share: float) -> None:
        """Replace each tensor with its sum over the processes, each weighted by its `share`."""
        for tensor in tensors if self.count > 1 else ():
            dist.all_reduce(tensor.mul_(share))

    def copy_first(self, tensors: Any) -> None:
        """Overwrite the tensors with the first process's."""
        for tensor in tensors if self.count > 1 else ():
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, 0)
            tensor.detach().copy_(dense)

    def part(self, batch: Tensor) -> tuple[Tensor, float]:
        """The rows of a batch that this process runs, and the share of the batch they count for.

        BatchNorm needs two rows. A batch too small for that is run by all, and counted once.
        """
        if self.count == 1 or (rows := len(batch)) < 2 * self.count:
            return batch, float(self.is_first)
        start, end = (rows * rank // self.count for rank in (self.rank, self.rank + 1))
        return batch[start:end], (end - start) / rows


ALONE = Processes()


def join(model: nn.Module) -> Processes:
    """Join torch's default process group, which under `torchrun` is started if need be."""
    if not dist.is_available():
        return ALONE
    if dist.is_torchelastic_launched() and not dist.is_initialized():
        if any(parameter.is_cuda for parameter in model.parameters()):
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            model.cuda()
        dist.init_process_group()
        atexit.register(_leave)
    return Processes(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else ALONE


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
