"""Layers that can be launched again on any of their rows, and give the same bits there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from mlfast.kernels.cpu.recording import current


class Rows(NamedTuple):
    """Which rows of its input a row of a layer's output reads."""

    extent: int = 1
    stride: int = 1
    padding: int = 0


@dataclass(eq=False)
class Stage:
    """A layer on images of (image, row, column, channel)."""

    #: Launches it for `(source, other, out, padding above the first row)`.
    launch: Callable[[Tensor, Tensor, Tensor, int], None]
    source: Tensor
    other: Tensor  # read pixel by pixel of `out`. It may be empty, or have one row for all
    out: Tensor
    rows: Rows

    def rows_read(self, rows: range) -> range:
        """Those of the source that these of `out` need."""
        extent, stride, padding = self.rows
        end = (rows.stop - 1) * stride - padding + extent
        return range(max(rows.start * stride - padding, 0), min(end, self.source.shape[1]))

    def padding_above(self, rows: range) -> int:
        """For these rows of `out`, if the source is cut down to `rows_read`."""
        return max(self.rows.padding - rows.start * self.rows.stride, 0)


def launch_stage(stage: Stage) -> None:
    """Launch the whole of it."""
    jobs = current.recorder.jobs if current.recorder else []
    first = len(jobs)
    stage.launch(stage.source, stage.other, stage.out, stage.rows.padding)
    for job in jobs[first:]:
        job.stage = stage
