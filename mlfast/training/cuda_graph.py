"""A step's forward and backward passes as a CUDA graph, which launches without Python."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

#: Takes a batch's tensors, replaces the parameters' gradients, and returns (loss, outputs).
type Passes = Callable[..., tuple[Tensor, Tensor]]

_WARM_UP = 3  # real steps, in which libraries choose algorithms and allocate


class Captured:
    """`Passes` that replay for batches of the first one's shape, and otherwise run as written."""

    def __init__(self, passes: Passes, model: nn.Module, device: torch.device) -> None:
        self.passes, self.parameters = passes, list(model.parameters())
        self.device = device
        self.stream, self.graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
        self.inputs: list[Tensor] = []
        self.runs = 0

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        with torch.cuda.device(self.device):  # capture and replay use the current one
            return self._run(tensors)

    def _run(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        self.inputs = self.inputs or [tensor.clone() for tensor in tensors]
        if [tensor.shape for tensor in tensors] != [tensor.shape for tensor in self.inputs]:
            return self.passes(*tensors)
        self.runs += 1
        for kept, tensor in zip(self.inputs, tensors, strict=True):
            kept.copy_(tensor)
        if self.runs <= _WARM_UP:
            return self._on_side_stream()
        if self.runs == _WARM_UP + 1:
            # By default, a loader's thread that pins memory meanwhile would break the capture.
            with torch.cuda.graph(
                self.graph, stream=self.stream, capture_error_mode="thread_local"
            ):
                self.results = self.passes(*self.inputs)
            self.gradients = [parameter.grad for parameter in self.parameters]
        self.graph.replay()
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            parameter.grad = gradient
        loss, outputs = self.results
        # They are read after later replays. Only outputs that are a tensor are read at all.
        return loss.clone(), outputs.detach().clone() if isinstance(outputs, Tensor) else outputs

    def _on_side_stream(self) -> tuple[Tensor, Tensor]:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            results = self.passes(*self.inputs)
        torch.cuda.current_stream().wait_stream(self.stream)
        return results
