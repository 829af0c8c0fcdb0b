"""Runs successive layers of a recording a band of rows at a time, so that they meet in L2.

`join_stages` finds the stages whose results only the next one reads, and gives each thread whole
bands of them. Those results then never leave its scratch memory. Rows that two bands need are
computed by both.
"""

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from mlfast.kernels.cpu.job import Job
from mlfast.kernels.cpu.pieces import MOST_OPERANDS, Piece, job_of
from mlfast.kernels.cpu.recording import Recorder, Recording, temporary
from mlfast.kernels.cpu.stages import Stage
from mlfast.kernels.cpu.team import share_of
from mlfast.kernels.cpu.threads import on_one_thread
from mlfast.kernels.sizes import ceil_div, round_up

_LONGEST_RUN = MOST_OPERANDS - 2  # each has an `other`, beside the run's source and output
_L2_BYTES = min(torch.cpu.get_capabilities().get("l2_cache_size") or 1 << 20, 1 << 20)
_BAND_BYTES = _L2_BYTES * 19 // 32  # of a stage's input and output together
_FEWEST_BYTES = 64 << 10  # of results for each thread, below which they stay in its cache anyway
_MOST_WEIGHT_BYTES = _L2_BYTES * 3 // 4  # each band reads them all
_BYTE_COST = 12  # of a result that leaves the cache and returns, in the operations of `Job.cost`


class _Layer(NamedTuple):
    stage: Any  # None for jobs that are not a `Stage`
    jobs: list[Job]


def _rows_needed(run: Sequence[_Layer], rows: range) -> list[range]:
    """Of the source and of each layer's output, for these rows of the last one's."""
    needed = [rows]
    for stage, _ in reversed(run):
        needed.insert(0, stage.rows_read(needed[0]))
    return needed


def _cut(run: Sequence[_Layer]) -> list[tuple[range, range]]:
    """The images and the rows of each piece."""
    (images, rows, *_), threads = run[-1].stage.out.shape, torch.get_num_threads()
    inner = [0, *(layer.stage.out.nbytes for layer in run[:-1]), 0]
    wanted = round_up(ceil_div(max(map(sum, itertools.pairwise(inner))), _BAND_BYTES), threads)
    if wanted <= images:
        return [(range(*share_of(images, at, wanted)), range(rows)) for at in range(wanted)]
    bands = ceil_div(wanted, images)
    while bands * images % threads and bands * images < 4 * threads:
        bands += 1
    bands = min(bands, rows)
    return [
        (range(image, image + 1), range(*share_of(rows, band, bands)))
        for image, band in itertools.product(range(images), range(bands))
    ]


def _gain(run: Sequence[_Layer]) -> float:
    """The operations that joining these layers saves."""
    threads, inner = torch.get_num_threads(), sum(layer.stage.out.nbytes for layer in run[:-1])
    tensors = (x for layer in run for job in layer.jobs for x in job.tensors)
    if inner < threads * _FEWEST_BYTES:
        return 0
    if (
        sum({x.data_ptr(): x.nbytes for x in tensors if not x.is_meta}.values())
        > _MOST_WEIGHT_BYTES
    ):
        return 0
    pieces = _cut(run)
    bands = [_rows_needed(run, rows) for rows in dict.fromkeys(rows for _, rows in pieces)]
    if len(pieces) < threads or not all(map(all, bands)):  # a band may read only padding
        return 0
    gain: float = _BYTE_COST * inner
    for at, (stage, jobs) in enumerate(run, 1):
        repeated = sum(len(needed[at]) for needed in bands) / stage.out.shape[1] - 1
        gain -= repeated * sum(job.tasks * job.cost for job in jobs)
    return gain


def _launch_band(stages: list[Stage], needed: list[range], *operands: Tensor) -> None:
    source, last, *others = operands
    for stage, other, rows in zip(stages, others, needed[1:], strict=True):
        shape = len(last), len(rows), *stage.out.shape[2:]
        out = last if stage is stages[-1] else temporary(last, *shape)
        stage.launch(source, other, out, stage.padding_above(rows))
        source = out


def _joined(run: Sequence[_Layer]) -> Job:
    """Bands of one form share a recording."""
    stages, recordings, pieces = [layer.stage for layer in run], dict[Hashable, Recording](), []
    operands = stages[0].source, stages[-1].out, *(stage.other for stage in stages)
    for images, rows in _cut(run):
        needed = _rows_needed(run, rows)
        spans = [
            range(1) if operand.shape[1] == 1 else span
            for operand, span in zip(operands, [needed[0], rows, *needed[1:]], strict=True)
        ]
        form = len(images), *map(len, needed), *map(Stage.padding_above, stages, needed[1:])
        if form not in recordings:
            parts = (
                x[images.start : images.stop, span.start : span.stop]
                for x, span in zip(operands, spans, strict=True)
            )
            with on_one_thread():
                recordings[form] = Recording(_launch_band, stages, needed, *parts)
        offsets = [
            x.itemsize * (images.start * x.stride(0) + span.start * x.stride(1))
            for x, span in zip(operands, spans, strict=True)
        ]
        pieces.append(Piece(recordings[form].program, offsets))
    job = job_of(pieces, operands)
    job.label = " with ".join(sorted({layer.jobs[0].label for layer in run}))
    return job


def _best_runs(chain: Sequence[_Layer]) -> list[Sequence[_Layer]]:
    """Cut a chain so as to gain the most. `best[n]` is the answer for its first n layers."""
    best: list[tuple[float, list[Sequence[_Layer]]]] = [(0.0, [])]
    for end in range(1, len(chain) + 1):
        choices = []
        for start in reversed(range(max(end - _LONGEST_RUN, 0), end)):
            (gain, runs), run = best[start], chain[start:end]
            choices.append((gain + (_gain(run) if len(run) > 1 else 0), [*runs, run]))
        best.append(max(choices, key=lambda choice: choice[0]))
    return best[-1][1]


def _storages(*tensors: Tensor) -> set[UntypedStorage]:
    return {x.untyped_storage() for x in tensors if x.is_meta and x.numel() > 0}


def _feeds(first: Stage, second: Stage) -> bool:
    """Whether the second's source is the first's whole output, which neither uses otherwise."""
    out, source, storage = first.out, second.source, first.out.untyped_storage()
    return (
        source.untyped_storage() is storage
        and storage not in _storages(first.source, first.other, second.other, second.out)
        and (source.shape, source.nbytes) == (out.shape, storage.nbytes())
        and source.is_contiguous()
        and out.is_contiguous()
    )


def _chains(recorder: Recorder, results: Sequence[Tensor]) -> list[list[_Layer]]:
    """All jobs, in layers. Within a chain, each layer alone reads the one before."""
    groups = itertools.groupby(recorder.jobs, lambda job: job.stage)
    layers = [_Layer(stage, list(jobs)) for stage, jobs in groups]
    touched = [_storages(*(x for job in layer.jobs for x in job.tensors)) for layer in layers]
    users = collections.Counter(itertools.chain(*touched, _storages(*results)))
    chains, last = list[list[_Layer]](), None
    for layer, storages in zip(layers, touched, strict=True):
        if stage := layer.stage:  # a band can reach only its operands, constants and temporaries
            rest = storages - _storages(stage.source, stage.other, stage.out)
            stage = (
                stage if all(users[x] == 1 and x in recorder.temporaries for x in rest) else None
            )
        if not (last and stage and _feeds(last, stage) and users[last.out.untyped_storage()] == 2):
            chains.append([])
        chains[-1].append(layer)
        last = stage
    return chains


def join_stages(recorder: Recorder, results: Sequence[Tensor]) -> None:
    """Rewrite the jobs of a finished recording. No result depends on whether or how."""
    runs = [run for chain in _chains(recorder, results) for run in _best_runs(chain)]
    recorder.jobs = [job for run in runs for job in ([_joined(run)] if run[1:] else run[0].jobs)]
