"""The `Learner` that follows the gradient of a loss."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlfast.training import behaviour, fingerprints
from mlfast.training.cuda_graph import Captured, Passes
from mlfast.training.data import Data, InMemory
from mlfast.training.learner import Learner, Tally
from mlfast.training.metrics import Metric
from mlfast.training.modes import start_training_with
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
        self._share = 1.0  # of the present batch, that this process counts
        self._weight = 1.0  # of this process's loss, against the mean over processes
        self._behaviour_of_metrics: dict[str, Any] | None = None
        loss = goal.criterion.loss
        self._loss_module = loss if isinstance(loss, nn.Module) else nn.Module()
        processes.copy_first(self._loss_state().values())

    def train(self, data: Data, epoch: int, tally: Tally) -> Iterator[int]:
        start_training_with(self._loss_module)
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
            "loss": fingerprints.of_loss(self.goal.criterion.loss),
            "list of metrics": list(self.metrics),
            "mixed_precision": self.goal.mixed_precision,
        }

    def plan(self, epochs: int, batches: int) -> dict[str, Any]:
        return {"schedule": self.optimization.schedule(epochs, batches)}

    def behaviour(self, batch: Sequence[Tensor]) -> dict[str, Any]:
        groups = {"set of parameter groups": self.optimization.groups(self.model)}
        if not batch:
            return groups
        x, y = batch
        if self._behaviour_of_metrics is None:  # once, as a metric may log what it is given
            self._behaviour_of_metrics = behaviour.of_metrics(self.goal, self.metrics, y)
        metrics = {"metric": self._behaviour_of_metrics}
        return groups | metrics | behaviour.of_model_and_loss(self.goal, x, y)

    def state_dict(self) -> dict[str, Any]:
        return self.optimization.state_dict() | {"loss": self._loss_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimization.load_state_dict(state)
        for name, tensor in self._loss_state().items():
            tensor.copy_(state.get("loss", {}).get(name, tensor))  # format 1 has none

    def _loss_state(self) -> dict[str, Tensor]:
        """The tensors of the loss that training may change."""
        loss = self._loss_module
        trained = {name: p.detach() for name, p in loss.named_parameters() if p.requires_grad}
        return trained | {name: buffer.detach() for name, buffer in loss.named_buffers()}

    def _fused_steps(self, data: Data) -> Any:
        offer: Any = getattr(type(self.model), "fused_steps", None)  # not a wrapped model's
        if (
            offer is not None
            and isinstance(data, InMemory)
            and data.columns[1].numel() == len(data.columns[1])
            and self.goal.criterion.is_default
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
        results, passes = Results(self.goal.criterion, tally), self._prepare_passes()
        for (x, y), share in data.batches(self.processes, epoch):
            if self.processes.count > 1:
                self._share, self._weight = share, self._weight_of_loss(y, share)
            if batches := results.add(*self._step(passes, x, y), y, share):
                yield batches
        yield results.flush()

    def _weight_of_loss(self, y: Tensor, share: float) -> float:
        """The factor that makes the mean of the processes' losses the whole batch's."""
        criterion, count = self.goal.criterion, self.processes.count
        if not criterion.is_separable:  # each has the whole batch's
            return 1.0
        if criterion.is_summed:
            return count * float(share > 0)
        if criterion.is_default or not criterion.counts_labels(y):
            return count * share
        masses = self.processes.gather(criterion.mass(y) if share else 0.0)
        return count * masses[self.processes.rank] / (sum(masses) or 1)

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
                self._passes = Captured(self._passes, self.model, self.goal.like.device)
        return self._passes

    def _run_passes(self, model: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        for group in self.optimization.optimizer.param_groups:  # `zero_grad` takes 10 times longer
            for parameter in group["params"]:
                parameter.grad = None
        with self.goal.precision():
            outputs = self.goal.run(model, x)
            loss = self.goal.loss(outputs, y, self.processes, self._share)
        self.optimization.backward(loss if self._weight == 1 else self._weight * loss)
        return loss.detach(), outputs
