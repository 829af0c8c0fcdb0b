"""The `Learner` that follows the gradient of a loss."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mlfast.training import fingerprints
from mlfast.training.cuda_graph import Captured, Passes
from mlfast.training.data import Data, InMemory
from mlfast.training.learner import Learner, Tally
from mlfast.training.metrics import Metric
from mlfast.training.objective import Objective, Results
from mlfast.training.optimization import Optimization
from mlfast.training.processes import Processes

_BETWEEN_REPORTS = 1 << 35  # rows times parameters: about a second


class Supervised(Learner):
    """Steps are autograd's, unless the model offers fused ones that give the same result.

    It offers them through `fused_steps(optimizer, x, y, batch_size)`. That returns None, or a
    function of `(rows, sizes)` that takes a step of cross-entropy for each batch, and returns
    each row's loss and whether it was classified correctly.
    """

    objective = "loss"

    def __init__(
        self,
        goal: Objective,
        optimization: Optimization,
        metrics: Mapping[str, Metric],
        processes: Processes,
        cuda_graph: bool,
    ) -> None:
        self.model, self.processes = goal.model, processes
        self.goal, self.optimization, self.metrics = goal, optimization, metrics
        self.cuda_graph = cuda_graph
        self._trained: list[bool] = []
        self._passes: Passes
        self._weight = 1.0  # of this process's loss, against the mean over processes

    def train(self, data: Data, epoch: int, tally: Tally) -> Iterator[int]:
        fused = self._fused_steps(data)
        if fused is None:
            return self._by_autograd(data, epoch, tally)
        assert isinstance(data, InMemory)
        return self._fused(fused, data, tally)

    def measure(self, data: Data) -> dict[str, float]:
        values = self.goal.measure(data, self.processes, self.metrics)
        return {name: float(value) for name, value in values.items()}

    def end_epoch(self, metrics: Mapping[str, float]) -> None:
        self.optimization.end_epoch(metrics)

    def settings(self) -> dict[str, Any]:
        return self.optimization.settings() | {
            "loss": fingerprints.of_loss(self.goal.loss),
            "list of metrics": list(self.metrics),
            "mixed_precision": self.goal.mixed_precision,
        }

    def state_dict(self) -> dict[str, Any]:
        return self.optimization.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimization.load_state_dict(state)

    def _fused_steps(self, data: Data) -> Any:
        offer: Any = getattr(type(self.model), "fused_steps", None)  # not a wrapped model's
        if (
            offer is not None
            and isinstance(data, InMemory)
            and data.columns[1].numel() == len(data.columns[1])
            and self.goal.has_default_loss
            and self.goal.mixed_precision is None
            and self.processes.count == 1
            and not self.optimization.schedules_batches
        ):
            return offer(
                self.model, self.optimization.optimizer, *data.columns, data.sampling.batch_size
            )
        return None

    def _fused(self, steps: Any, data: InMemory, tally: Tally) -> Iterator[int]:
        size = sum(parameter.numel() for parameter in self.model.parameters())
        for rows, sizes in data.sampling.draw().stretches(_BETWEEN_REPORTS // size):
            losses, hits = steps(rows, sizes)
            tally.add("loss", losses.sum(dtype=torch.float64), len(rows))
            tally.add("accuracy", hits.sum(), len(rows))
            yield len(sizes)

    def _by_autograd(self, data: Data, epoch: int, tally: Tally) -> Iterator[int]:
        results, passes = Results(self.goal, tally), self._prepare_passes()
        for (x, y), share in data.batches(self.processes, epoch):
            if self.processes.count > 1:
                self._weight = self._share_of_loss(y, share) * self.processes.count
            if batches := results.add(*self._step(passes, x, y), y, share):
                yield batches
        yield results.flush()

    def _share_of_loss(self, y: Tensor, share: float) -> float:
        """The factor that makes the processes' losses add up to the whole batch's."""
        if self.goal.is_summed:
            return float(share > 0)
        if self.goal.has_default_loss or not self.goal.counts_labels(y):
            return share
        masses = self.processes.gather(self.goal.mass(y) if share else 0.0)
        return masses[self.processes.rank] / (sum(masses) or 1)

    def _step(self, passes: Passes, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Update the weights, and return the loss and the outputs from before that."""
        evaluations = []

        def gradients() -> Tensor:
            evaluations.append(passes(x, y))
            loss = evaluations[-1][0]
            if self.optimization.reevaluates:  # all processes must search the same line
                self.processes.add_up([loss := loss.clone()], self._weight / self.processes.count)
            return loss

        self.optimization.step(gradients)
        return evaluations[0]

    def _prepare_passes(self) -> Passes:
        """DDP and a graph fix which parameters get gradients, and are redone if that changes."""
        trained = [parameter.requires_grad for parameter in self.model.parameters()]
        if trained != self._trained:
            self._trained, self._passes = trained, functools.partial(self._run_passes, self.model)
            if self.processes.count > 1:
                shared = nn.parallel.DistributedDataParallel(
                    self.model, find_unused_parameters=True
                )
                self._passes = functools.partial(self._run_passes, shared)
            elif self.cuda_graph:
                self._passes = Captured(self._passes, self.model)
        return self._passes

    def _run_passes(self, model: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        for group in self.optimization.optimizer.param_groups:  # `zero_grad` takes 10 times longer
            for parameter in group["params"]:
                parameter.grad = None
        with self.goal.precision():
            outputs = model(x)
            loss = self.goal.loss(outputs, y)
        self.optimization.backward(loss if self._weight == 1 else self._weight * loss)
        return loss.detach(), outputs
