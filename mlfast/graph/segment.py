"""One segment of a graph, as a function: it finds its plan for each call, and runs it."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from mlfast.graph import operations as op
from mlfast.graph.eager import run_chain, takes_batch_moments
from mlfast.graph.reading import example
from mlfast.graph.sentinel import TensorSentinel
from mlfast.graph.steps import Steps, call_node, reshaped_like, with_values
from mlfast.graph.weights import Weights, whereabouts
from mlfast.kernels.epilogue import Curve
from mlfast.kernels.precision import call_in
from mlfast.ops.dispatch.backends import choose_kernel, on_gpu
from mlfast.ops.dispatch.internals import is_plain_cpu_call
from mlfast.ops.dispatch.plans import Plan, Plans
from mlfast.ops.dispatch.registry import needs_gradient
from mlfast.ops.precision import autocast_obstacle, in_float32, replaces_autocast

_MOST_PLANS = 64  # input sizes


class _Planned(NamedTuple):
    """The plans for one state of the weights."""

    fixed: Sequence[Tensor]
    sentinel: TensorSentinel
    place: Hashable
    plans: Plans


class Segment:
    """On the CPU it is recorded, with its backward pass if need be. Elsewhere it calls our ops."""

    def __init__(
        self,
        steps: Steps,
        constants: set[Node],
        bound: dict[Node, Tensor],
        weights: Weights | None,
        precision: str,
    ) -> None:
        """`constants` are a frozen model's weights. Calls give them apart, or not if `bound`."""
        self.steps, self._weights, self._precision = steps, weights, precision
        self.varying = [node for node in steps.inputs if node not in constants]
        self.given = [node for node in steps.inputs if node in constants and node not in bound]
        self._bound = {node: bound[node] for node in steps.inputs if node in bound}
        self.fixed = [*self.given, *self._bound]
        self._planned: _Planned | None = None

    def run(self, varying: Sequence[Any], given: Sequence[Tensor]) -> tuple[Any, ...]:
        """Return the values of `steps.outputs`."""
        planned = self._planned
        if (
            planned is None
            or not all(map(operator.is_, given, planned.fixed))
            or planned.sentinel.may_have_changed()
        ):
            planned = self._planned = self._look_again([*given, *self._bound.values()], planned)
        return planned.plans.find(*varying)(varying, planned.fixed)

    def _look_again(self, fixed: list[Tensor], old: _Planned | None) -> _Planned:
        sentinel, place = TensorSentinel(fixed), whereabouts(fixed)
        if old is not None and old.place == place:
            return _Planned(fixed, sentinel, place, old.plans)
        plans = Plans(
            lambda *varying: call_in(self._precision, self._plan, varying, fixed), _MOST_PLANS
        )
        return _Planned(fixed, sentinel, place, plans)

    def _obstacle(self, tensors: list[Tensor]) -> str | None:
        if not is_plain_cpu_call(tensors) or any(t.dtype != tensors[0].dtype for t in tensors):
            return "its tensors are not plain, or differ in dtype"
        if tensors[0].dtype == torch.float64 and any(
            chain.activation.curve == Curve.GELU for chain in self._chains()
        ):
            return "GELU has a kernel for float32 only"
        return autocast_obstacle(tensors[0])

    def _chains(self) -> list[op.Chain]:
        return [step for step in self.steps.operations.values() if isinstance(step, op.Chain)]

    def _plan(self, varying: Sequence[Any], fixed: Sequence[Tensor]) -> Plan:
        tensors = [value for value in (*varying, *fixed) if isinstance(value, Tensor)]
        is_cpu = not any(map(on_gpu, tensors))
        if is_cpu and replaces_autocast(self._precision, varying, fixed):
            return self._plan_for_autocast(varying, fixed)
        if not is_cpu or self._obstacle(tensors) or not choose_kernel("graph", *tensors):
            return self._call_ops
        if needs_gradient(*tensors) or any(map(takes_batch_moments, self._chains())):
            return self._plan_training(varying, fixed)
        from mlfast.graph.replay import Replay
        from mlfast.kernels.cpu.memory import release_freed_memory

        pins = [self._weights.pin(weight) if self._weights else None for weight in fixed]
        loose = [at for at, pin in enumerate(pins) if pin is None]
        nodes = [*self.varying, *(self.fixed[at] for at in loose)]
        pinned = {node: pin for node, pin in zip(self.fixed, pins, strict=True) if pin}
        replay = Replay(
            self.steps, nodes, [*varying, *(fixed[at] for at in loose)], pinned, tensors[0].dtype
        )
        if pinned:  # packing them leaves holes of about their own size
            release_freed_memory()
        return lambda varying, fixed: replay(*varying, *[fixed[at] for at in loose])

    def _plan_for_autocast(self, varying: Sequence[Any], fixed: Sequence[Tensor]) -> Plan:
        with torch.autocast("cpu", enabled=False):
            plan = self._plan(in_float32(varying), fixed)

        def run(varying: Sequence[Any], fixed: Sequence[Tensor]) -> tuple[Any, ...]:
            with torch.autocast("cpu", enabled=False):
                return tuple(
                    map(self._as_eager, self.steps.outputs, plan(in_float32(varying), fixed))
                )

        return plan if plan == self._call_ops else run

    def _plan_training(self, varying: Sequence[Any], fixed: Sequence[Tensor]) -> Plan:
        if not any(isinstance(chain.start, op.Convolve) for chain in self._chains()):
            return self._call_ops  # which choose between our products and torch's
        from mlfast.graph.tape.segments import record_segment

        def in_ops(values: list[Any]) -> tuple[Any, ...]:
            return self._call_ops(values, ())

        nodes = [*self.varying, *self.fixed]
        recorded = record_segment(self, self.steps, nodes, [*varying, *fixed], in_ops)
        return self._call_ops if recorded is None else lambda x, fixed: recorded([*x, *fixed])

    def _call_ops(self, varying: Sequence[Any], fixed: Sequence[Tensor]) -> tuple[Any, ...]:
        values = dict(zip([*self.varying, *self.fixed], [*varying, *fixed], strict=True))
        for node, operation in self.steps.operations.items():
            if isinstance(operation, op.Chain):
                values[node] = run_chain(with_values(operation, values.__getitem__), True)
            elif isinstance(operation, op.Reshape):
                values[node] = values[operation.input].reshape(reshaped_like(node, values))
            else:
                values[node] = call_node(node, values)
            for finished in self.steps.last_uses[node]:
                del values[finished]
        return tuple(self._as_eager(node, values[node]) for node in self.steps.outputs)

    def _as_eager(self, node: Node, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        order = self.steps.axis_orders[node]
        value = value.to(example(node).dtype)
        if value.permute(order).is_contiguous():
            return value
        return torch.empty_permuted(
            value.shape, order, dtype=value.dtype, device=value.device
        ).copy_(value)
