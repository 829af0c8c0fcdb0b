"""The processes that train one model together, under `torchrun`."""

import atexit
import copy
import os
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

if dist.is_available():
    # Optimisers import this. If a process group exists by then, its default arguments keep that
    # group's threads running after it is destroyed, and they can abort the interpreter's exit.
    import torch.distributed.nn.functional  # noqa: F401


@dataclass(frozen=True)
class Processes:
    """This process's place among them. All must make the same calls, in the same order."""

    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        """Whether this is the process that reports and writes files."""
        return self.rank == 0

    def gather[Value](self, value: Value) -> list[Value]:
        """Return each process's `value`."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def agree[Value](self, value: Value) -> Value:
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

    def whole_batch(self, outputs: Any, y: Tensor) -> tuple[Any, Tensor]:
        """Join each process's rows. The gradient of a loss of these reaches this process's own."""

        def joined(part: Any) -> Any:
            if isinstance(part, MutableMapping):
                mapping = copy.copy(part)
                for key, value in part.items():
                    mapping[key] = joined(value)
                return mapping
            if isinstance(part, (tuple, list)):
                return getattr(part, "_make", type(part))(list(map(joined, part)))
            if not isinstance(part, Tensor):
                return part
            has_rows = all(self.gather(part.shape[:1] == y.shape[:1]))  # a penalty, say, has none
            return self._joined_rows(part) if has_rows else part

        if not isinstance(outputs, (Tensor, MutableMapping, tuple, list)):
            raise TypeError(
                "with several processes, a model must output tensors, or tuples or dicts of them, "
                f"got {type(outputs).__name__}"
            )
        whole = self._joined_rows(outputs) if isinstance(outputs, Tensor) else joined(outputs)
        return whole, self._joined_rows(y)

    def _joined_rows(self, own: Tensor) -> Tensor:
        parts = [part.to(own.device) for part in self.gather(own.detach().to("cpu", copy=True))]
        if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
            raise ValueError(
                "a loss of your own needs the rows of all processes in one shape, got "
                f"{sorted(shapes)}: pad them to one length"
            )
        parts[self.rank] = own.view_as(own)
        if own.requires_grad:  # the processes' gradients are averaged, and these must add up
            parts[self.rank].register_hook(lambda gradient: gradient * self.count)
        return torch.cat(parts)


ALONE = Processes()


def join(model: nn.Module) -> Processes:
    """Join torch's default process group, which under `torchrun` is started if need be."""
    if not dist.is_available():
        return ALONE
    if dist.is_torchelastic_launched() and not dist.is_initialized():
        if any(parameter.is_cuda for parameter in model.parameters()):
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            model.cuda()
        # torch would choose by the machine, and NCCL cannot serve a model on the CPU.
        device = next(model.parameters(), torch.empty(0)).device
        dist.init_process_group(dist.get_default_backend_for_device(device))
        atexit.register(_leave)
    return Processes(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else ALONE


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
