"""The `Learner` that follows the gradient of a loss."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mlfast.graph.backend import backend
from mlfast.ops.mlp import WORK_AT_ONCE, Job, Steps
from mlfast.training import behaviour, fingerprints
from mlfast.training.callbacks import Step, StepCallback, StoppedError, asks_to_stop
from mlfast.training.cuda_graph import Captured, Passes
from mlfast.training.data import Batch, Data, InMemory
from mlfast.training.learner import Learner, Tally
from mlfast.training.losses import mean_squared_error
from mlfast.training.metrics import Metric
from mlfast.training.modes import start_training_with
from mlfast.training.objective import Objective
from mlfast.training.optimization import Optimization
from mlfast.training.processes import Processes
from mlfast.training.results import Results


@dataclass(frozen=True)
class Stepping:
    """How a run takes its steps, as `Trainer`'s arguments of these names say."""

    accumulate: int
    step_callbacks: Sequence[StepCallback]
    cuda_graph: bool
    compile: bool


class Supervised(Learner):
    """Steps are autograd's, unless the model offers fused ones that give the same result.

    It offers them through `fused_steps(job)`, which returns `ops.mlp.Steps` or None.
    """

    objective = "loss"

    def __init__(
        self,
        goal: Objective,
        optimization: Optimization,
        metrics: Mapping[str, Metric],
        processes: Processes,
        stepping: Stepping,
    ) -> None:
        self.model, self.processes = goal.model, processes
        self.goal, self.optimization, self.metrics = goal, optimization, metrics
        self.stepping, self._steps = stepping, 0
        self._trained: list[bool] = []
        self._compiled: Any = (
            torch.compile(self.model, backend=backend) if stepping.compile else self.model
        )
        self._runner: Any = self._compiled  # or what shares it among processes
        self._captured: Passes | None = None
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
            "accumulate": self.stepping.accumulate,
        }

    def plan(self, epochs: int, batches: int) -> dict[str, Any]:
        steps = -(-batches // self.stepping.accumulate)
        return {"schedule": self.optimization.schedule(epochs, steps)}

    def behaviour(self, batch: Sequence[Tensor]) -> dict[str, Any]:
        groups = {"set of parameter groups": self.optimization.groups(self.model)}
        if not batch:
            return groups
        *x, y = batch
        if self._behaviour_of_metrics is None:  # once, as a metric may log what it is given
            self._behaviour_of_metrics = behaviour.of_metrics(self.goal, self.metrics, y)
        metrics = {"metric": self._behaviour_of_metrics}
        return groups | metrics | behaviour.of_model_and_loss(self.goal, x, y)

    def state_dict(self) -> dict[str, Any]:
        return self.optimization.state_dict() | {"loss": self._loss_state(), "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimization.load_state_dict(state)
        self._steps = state.get("steps", 0)  # format 1 has neither this nor the loss
        for name, tensor in self._loss_state().items():
            tensor.copy_(state.get("loss", {}).get(name, tensor))

    def _loss_state(self) -> dict[str, Tensor]:
        """The tensors of the loss that training may change."""
        loss = self._loss_module
        trained = {name: p.detach() for name, p in loss.named_parameters() if p.requires_grad}
        return trained | {name: buffer.detach() for name, buffer in loss.named_buffers()}

    def _fused_steps(self, data: Data) -> Steps | None:
        offer: Any = getattr(type(self.model), "fused_steps", None)  # not a wrapped model's
        criterion, optimization = self.goal.criterion, self.optimization
        is_regression = criterion.loss is mean_squared_error
        if (
            offer is not None
            and isinstance(data, InMemory)
            and len(data.columns) == 2
            and (criterion.is_default or is_regression)
            and self.goal.mixed_precision is None
            and self.processes.count == 1
            and not optimization.schedules_batches
            and not self.stepping.step_callbacks
        ):
            (x, y), rows = data.columns, data.batch_size * self.stepping.accumulate
            optimizer, clip_norm = optimization.optimizer, optimization.clip_norm
            job = Job(optimizer, x, y, data.weights, is_regression, min(rows, len(x)), clip_norm)
            return offer(self.model, job)
        return None

    def _fused(self, steps: Steps, data: InMemory, tally: Tally) -> Iterator[int]:
        """No layer sees its batch as a whole, so a step's batches are simply joined."""
        size = sum(parameter.numel() for parameter in self.model.parameters())
        plan, accumulate = data.sampling.draw(), self.stepping.accumulate
        batches_left = len(plan.sizes)
        for rows, sizes in plan.joined(accumulate).stretches(WORK_AT_ONCE // size):
            losses, hits = steps(rows, sizes)
            mass = len(rows) if data.weights is None else data.weights[rows].sum()
            tally.add("loss", losses, mass)
            if self.goal.criterion.classifies:
                tally.add("accuracy", hits, mass)
            self._steps += len(sizes)
            yield (batches := min(batches_left, len(sizes) * accumulate))
            batches_left -= batches

    def _by_autograd(self, data: Data, epoch: int, tally: Tally) -> Iterator[int]:
        results, batches = Results(self.goal.criterion, tally), data.batches(self.processes, epoch)
        self._prepare_passes()
        while group := list(itertools.islice(batches, self.stepping.accumulate)):
            parts = self._parts_of_step(group)
            evaluations = self._step(group, parts)
            self._steps += 1
            if self.stepping.step_callbacks:
                losses = (float(loss) * p for (loss, _), p in zip(evaluations, parts, strict=True))
                self._call_back(Step(self._steps, epoch, sum(losses)))
            for (loss, logits), batch in zip(evaluations, group, strict=True):
                if count := results.add(loss, logits, batch):
                    yield count
        yield results.flush()

    def _call_back(self, step: Step) -> None:
        answers = [asks_to_stop(callback(step)) for callback in self.stepping.step_callbacks]
        if any(self.processes.gather(any(answers))):
            raise StoppedError
        self._prepare_passes()

    def _parts_of_step(self, group: list[Batch]) -> list[float]:
        """The factors that make the sum of the batches' losses the loss of all their rows."""
        criterion = self.goal.criterion
        if len(group) == 1 or criterion.is_summed:
            return [1.0] * len(group)
        own = [criterion.mass(batch.columns[-1]) if batch.share else 0.0 for batch in group]
        masses = [sum(parts) for parts in zip(*self.processes.gather(own), strict=True)]
        return [mass / (sum(masses) or 1) for mass in masses]

    def _part_of_batch(self, batch: Batch) -> float:
        """The factor that makes the mean of the processes' losses the whole batch's."""
        criterion, count, share = self.goal.criterion, self.processes.count, batch.share
        if count == 1 or not criterion.is_separable_with(batch.weights):
            return 1.0  # each has the whole batch's
        if criterion.is_summed:
            return count * float(share > 0)
        masses = self.processes.gather(criterion.mass(batch.columns[-1]) if share else 0.0)
        return count * masses[self.processes.rank] / (sum(masses) or 1)

    def _step(self, group: list[Batch], parts: list[float]) -> list[tuple[Tensor, Any]]:
        """Update the weights, and return each batch's loss and logits from before that."""
        factors = [p * self._part_of_batch(batch) for p, batch in zip(parts, group, strict=True)]
        evaluations: list[tuple[Tensor, Any]] = []

        def gradients() -> Tensor:
            if self._captured is not None:
                (batch,) = group
                weights = [] if batch.weights is None else [batch.weights]
                latest = [self._captured(*batch.columns, *weights)]
            else:
                latest = self._gradients(group, factors)
            evaluations.extend([] if evaluations else latest)
            if not self.optimization.reevaluates:
                return latest[0][0]
            total: Any = sum(f * loss for f, (loss, _) in zip(factors, latest, strict=True))
            self.processes.add_up([total], 1 / self.processes.count)  # all search the same line
            return total

        self.optimization.step(gradients)
        return evaluations

    def _prepare_passes(self) -> None:
        """DDP and a graph fix which parameters get gradients, and are redone if that changes."""
        if self.processes.count == 1 and not self.stepping.cuda_graph:
            return
        trained = [parameter.requires_grad for parameter in self.model.parameters()]
        if trained == self._trained:
            return
        self._trained = trained
        if self.processes.count > 1:
            self._runner = nn.parallel.DistributedDataParallel(
                self._compiled, find_unused_parameters=True
            )
        else:
            self._captured = Captured(self._of_tensors, self.model, self.goal.like.device)

    def _of_tensors(self, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        """`_gradients` of one batch's columns and then any weights, as a graph takes them."""
        count = len(self.goal.call.dtypes) + 1
        return self._gradients([Batch(tensors[:count], 1.0, *tensors[count:])], [1.0])[0]

    def _gradients(self, group: list[Batch], factors: list[float]) -> list[tuple[Tensor, Any]]:
        for options in self.optimization.optimizer.param_groups:  # `zero_grad` is 10 times slower
            for parameter in options["params"]:
                parameter.grad = None
        evaluations = []
        for batch, factor in zip(group, factors, strict=True):
            waits = self.processes.count > 1 and batch is not group[-1]
            with self._runner.no_sync() if waits else contextlib.nullcontext():
                with self.goal.precision():
                    loss, logits = self.goal.loss(self._runner, batch, self.processes)
                self.optimization.backward(loss if factor == 1 else factor * loss)
            evaluations.append((loss.detach(), logits))
        return evaluations
