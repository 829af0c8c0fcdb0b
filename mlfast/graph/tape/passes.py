"""The two programs of a tape, and the one block of memory that they share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from mlfast.graph import layouts
from mlfast.graph.tape.tape import Backward, Tape
from mlfast.kernels.cpu.memory import new_result
from mlfast.kernels.cpu.program import Program
from mlfast.kernels.cpu.recording import Recorder, recording_into, stand_in
from mlfast.kernels.cpu.target import CACHE_LINE
from mlfast.kernels.forking import preparing
from mlfast.kernels.precision import call_in, planning
from mlfast.kernels.sizes import round_up

#: Launches the steps on the inputs. Each result covers a temporary of its own.
type Forward = Callable[[Tape, list[Any]], Sequence[Tensor]]


def _layouts(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


def _storages(recorder: Recorder) -> dict[Any, Tensor]:
    """A tensor of each storage that its jobs touch."""
    return {t.untyped_storage(): t for job in recorder.jobs for t in job.tensors if t.is_meta}


def _copy(value: Tensor, layout: Tensor) -> Tensor:
    layouts.copy(value, result := layouts.temporary_like(layout))
    return result


class _BackwardPass(NamedTuple):
    program: Program
    positions: list[int]  # of the inputs that get a gradient
    layouts: list[tuple[Any, ...]]


class Passes:
    """For inputs like `examples`, of which those that are `tracked` get gradients."""

    def __init__(self, forward: Forward, examples: Sequence[Any], tracked: Sequence[bool]) -> None:
        self._precision = planning.precision
        self._inputs, recorder = list(map(stand_in, examples)), Recorder()
        self._tape = Tape([x for x, flag in zip(self._inputs, tracked, strict=True) if flag])
        with recording_into(recorder):
            self._outputs = forward(self._tape, self._inputs)
        self.is_differentiable = tuple(map(self._tape.tracks, self._outputs))

        whole = self._record_backward(self.is_differentiable)
        read = _storages(whole[0])
        with recording_into(recorder):  # the caller may change a result in place
            results = [_copy(x, x) if x.untyped_storage() in read else x for x in self._outputs]
        self._kept = [x for storage, x in read.items() if storage in recorder.temporaries]
        self._offsets, self.kept_bytes = list[int](), 0
        for tensor in self._kept:
            self._offsets.append(self.kept_bytes)
            self.kept_bytes += round_up(tensor.untyped_storage().nbytes(), CACHE_LINE)

        self._tensors = [at for at, x in enumerate(self._inputs) if isinstance(x, Tensor)]
        #: The positions of the inputs that the backward pass reads.
        self.needed = [at for at in self._tensors if self._inputs[at].untyped_storage() in read]
        self.layouts = _layouts(results)
        inputs = [self._inputs[at] for at in self._tensors]
        self.program = recorder.program([*inputs, *self._kept, *results])
        self._backward_passes = {self.is_differentiable: self._placed(*whole)}

    def _record_backward(
        self, is_reached: Sequence[bool]
    ) -> tuple[Recorder, list[Tensor], dict[int, Tensor]]:
        recorder, backward, seeds = Recorder(), Backward(self._tape), list[Tensor]()
        results, taken = dict[int, Tensor](), set[Any]()
        for output, flag in zip(self._outputs, is_reached, strict=True):
            if flag:
                seeds.append(stand_in(output))
                backward.add(output, seeds[-1])
        with recording_into(recorder):
            backward.run()
            for position, input in enumerate(self._inputs):
                if self._tape.tracks(input) and (gradient := backward.take(input)) is not None:
                    storage = gradient.untyped_storage()
                    is_own = storage in recorder.temporaries and storage not in taken
                    is_ready = is_own and layouts.fills_like(gradient, input)
                    results[position] = gradient if is_ready else _copy(gradient, input)
                    taken.add(storage)
        return recorder, seeds, results

    def _placed(
        self, recorder: Recorder, seeds: list[Tensor], results: dict[int, Tensor]
    ) -> _BackwardPass:
        inputs = [self._inputs[at] for at in self.needed]
        program = recorder.program([*inputs, *self._kept, *seeds, *results.values()])
        shapes = [layouts.dense_like(self._inputs[at]) for at in results]
        return _BackwardPass(program, list(results), _layouts(shapes))

    def _run(
        self, program: Program, inputs: Sequence[Tensor], block: Tensor, others: Sequence[Tensor]
    ) -> None:
        start = block.data_ptr()
        kept = [start + offset for offset in self._offsets]
        program.run([*map(Tensor.data_ptr, inputs), *kept, *map(Tensor.data_ptr, others)])

    def forward(self, values: Sequence[Any], block: Tensor) -> list[Tensor]:
        """Return the results, and fill `block`, which has `kept_bytes`."""
        results = [new_result(*layout) for layout in self.layouts]
        self._run(self.program, [values[at] for at in self._tensors], block, results)
        return results

    def backward(
        self, needed: Sequence[Tensor], block: Tensor, gradients: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """The gradient of each input. Those of the results have the results' layouts."""
        is_reached = tuple(gradient is not None for gradient in gradients)
        if is_reached not in self._backward_passes:
            with preparing:
                recorded = call_in(self._precision, self._record_backward, is_reached)
                self._backward_passes[is_reached] = self._placed(*recorded)
        program, positions, result_layouts = self._backward_passes[is_reached]
        results = [new_result(*layout) for layout in result_layouts]
        self._run(program, needed, block, [*(x for x in gradients if x is not None), *results])
        found: list[Tensor | None] = [None] * len(self._inputs)
        for position, result in zip(positions, results, strict=True):
            found[position] = result
        return found
