"""The hidden units' part of the free energy, with the product, softplus and sum fused."""

import math

from torch import Tensor

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.copy import copy
from mlfast.kernels.cpu.functions import softplus
from mlfast.kernels.cpu.job import Scratch
from mlfast.kernels.cpu.memory import ceil_div
from mlfast.kernels.cpu.rbm.fields import (
    GROUP,
    Connections,
    State,
    add_inputs,
    block_size,
    connections,
    load_state,
    padded_bias,
    reset_fields,
    state_scratch,
)
from mlfast.kernels.cpu.simd import lane_numbers, sum_lanes, where
from mlfast.kernels.cpu.threads import launch
from mlfast.kernels.cpu.view import View, vectors


@jit
def _sum_softplus(
    block: int,
    visible: View,
    inputs: Connections,
    skip_zeros: bool,
    sums: View,
    kept_fields: View,
    state: State,
    fields: View,
) -> None:
    first = block * len(fields)
    rows = visible[first : first + len(fields)]
    load_state(rows, state, skip_zeros)
    block_fields = vectors(fields, GROUP)[: len(rows), 0]
    for group in range(len(inputs.weight)):
        reset_fields(inputs, group, block_fields)
        add_inputs(state, False, inputs, group, block_fields)
        units = kept_fields.shape[1] - group * GROUP
        for row in range(len(rows)):
            terms = where(lane_numbers(GROUP) < units, softplus(block_fields[row]), 0)
            sums[first + row] += sum_lanes(terms)
        if len(kept_fields) > 0:
            copy(fields[: len(rows), :units], kept_fields[first:, group * GROUP :])


def sum_softplus(
    visible: Tensor, weight: Tensor, hidden_bias: Tensor, keep_fields: bool
) -> tuple[Tensor, Tensor]:
    """Return `softplus(fields).sum(1)` and `fields = visible @ weight + hidden_bias`.

    The fields have no rows unless `keep_fields`.
    """
    (rows, n_visible), dtype = visible.shape, weight.dtype
    sums = weight.new_zeros(rows)
    fields = weight.new_empty(rows if keep_fields else 0, len(hidden_bias))
    block = block_size(rows)
    launch(
        _sum_softplus,
        visible,
        connections(weight, padded_bias(hidden_bias)),
        math.isfinite(weight.sum()),  # 0 * NaN is NaN, and must not be skipped
        sums,
        fields,
        state_scratch(dtype, block, n_visible),
        Scratch(dtype, (block, GROUP)),
        tasks=ceil_div(rows, block),
        cost=block * weight.numel(),
    )
    return sums, fields
