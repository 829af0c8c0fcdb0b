"""Block Gibbs sampling, with all steps in one launch.

A program samples one tile of (chains, units) in one half-step, once the tiles of the half-step
before it are done for these chains. If it kept a few chains for all steps instead, every program
would read all the weights in each, and the cache could not deliver them fast enough.

Weights and states are split into bfloat16 parts, so that tensor cores multiply them exactly. A
binary state has only one part.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mlfast.kernels.gpu.constants import SEAL, constants
from mlfast.kernels.gpu.products import PARTS, dot
from mlfast.kernels.gpu.rbm import tickets, units
from mlfast.kernels.gpu.rbm.matrices import (
    Matrix,
    Parts,
    as_matrix,
    as_parts,
    load,
    part_at,
    split_matrix,
    store,
    store_parts,
)
from mlfast.kernels.sizes import ceil_div

# A weight takes three times a state's bytes, so a tile has more chains than units.
_CHAINS, _UNITS = tl.constexpr(128), tl.constexpr(64)
_SENDERS = tl.constexpr(32)  # at a time: 20 KiB, so that two programs share a multiprocessor
_WARPS, _STAGES = 8, 4
_REGISTERS = 128  # also for the sake of the second program, whose products hide the first's waits
PROGRAMS_AT_ONCE = 1 << 18  # at most about a second's work, which a display's watchdog allows


class _Kind(NamedTuple):
    units: str  # of the visible layer
    parts: int  # that its samples need


class _Layer(NamedTuple):
    state: Parts  # (chains, units)
    weight: Parts  # (senders, units)
    bias: Matrix  # (1, units)
    out: Matrix  # (chains, units)
    seal: tl.constexpr = SEAL


class _Chains(NamedTuple):
    start: Matrix  # (chains, visible units)
    clamp: Matrix | None  # the same, of bytes
    beta: Matrix  # (chains, 1); no rows if all are 1
    keys: Matrix | None  # (chains, visible units), for Potts units
    seed: tl.tensor
    seal: tl.constexpr = SEAL


class _Tile(NamedTuple):
    chain: tl.tensor  # a column
    first_unit: tl.tensor
    unit: tl.tensor  # a row
    step: tl.tensor
    is_last: tl.tensor  # of the launch's steps


@triton.jit
def _fields(layer: _Layer, senders: _Layer, parts: tl.tensor, tile: _Tile) -> tl.tensor:
    # Tensor cores round towards 0. Kept apart, the leading products have few bits to lose.
    leading = tl.zeros((_CHAINS, _UNITS), tl.float32)
    rest = tl.zeros_like(leading)
    for part in range(parts - 1, -1, -1):
        for first in range(0, senders.out.shape[1], _SENDERS):
            sender = first + tl.arange(0, _SENDERS)
            state = tl.load(part_at(senders.state, part, tile.chain, sender[None, :]))
            high = tl.load(part_at(layer.weight, 0, sender[:, None], tile.unit))
            middle = tl.load(part_at(layer.weight, 1, sender[:, None], tile.unit))
            low = tl.load(part_at(layer.weight, 2, sender[:, None], tile.unit))
            leading, rest = dot(state, high, leading), dot(state, middle, dot(state, low, rest))
    return leading + rest + load(layer.bias, 0, tile.unit)


@triton.jit
def _sample(
    fields: tl.tensor, chains: _Chains, tile: _Tile, half_step: tl.tensor, kind: tl.constexpr
) -> tl.tensor:
    level = units.noise_levels(chains.seed, tile.chain, tile.first_unit, half_step, _UNITS)
    beta = tl.where(tile.chain < chains.beta.shape[0], load(chains.beta, tile.chain, 0), 1.0)
    if kind == "gaussian":
        values = units.gaussian(fields, beta, level)
    elif kind == "potts":
        values = units.potts(fields, beta, level)
    else:
        values = units.bernoulli(fields, beta, level)
    return values


@triton.jit
def _set_state(layer: _Layer, tile: _Tile, values: tl.tensor, parts: tl.constexpr) -> None:
    store_parts(layer.state, tile.chain, tile.unit, values, parts)
    if tile.is_last:
        store(layer.out, tile.chain, tile.unit, values)


@triton.jit
def _set_visible(
    visible: _Layer, chains: _Chains, tile: _Tile, values: tl.tensor, kind: _Kind
) -> None:
    if chains.clamp is not None:
        is_clamped = load(chains.clamp, tile.chain, tile.unit) != 0
        values = tl.where(is_clamped, load(chains.start, tile.chain, tile.unit), values)
    _set_state(visible, tile, values, kind.parts)


@triton.jit
def _run_tile(
    phase: tl.tensor,
    tile: _Tile,
    visible: _Layer,
    hidden: _Layer,
    chains: _Chains,
    n_states: tl.tensor,
    kind: _Kind,
) -> None:
    if phase == 0:
        parts = tl.where(tile.step == 0, PARTS, kind.parts)  # the start need not be binary
        fields = _fields(hidden, visible, parts, tile)
        _set_state(hidden, tile, _sample(fields, chains, tile, 2 * tile.step, "bernoulli"), 1)
    elif phase == 1:
        fields = _fields(visible, hidden, 1, tile)
        values = _sample(fields, chains, tile, 2 * tile.step + 1, kind.units)
        if kind.units == "potts":
            store(chains.keys, tile.chain, tile.unit, values)
        else:
            _set_visible(visible, chains, tile, values, kind)
    elif kind.units == "potts":
        values = units.choose_states(chains.keys, tile.chain, tile.unit, n_states)
        _set_visible(visible, chains, tile, values, kind)


@triton.jit(do_not_specialize=["n_states", "first_step", "steps"])
def run_chains(
    visible: _Layer,
    hidden: _Layer,
    chains: _Chains,
    counters: tl.tensor,
    n_states: tl.tensor,
    first_step: tl.tensor,
    steps: tl.tensor,
    kind: _Kind,
) -> None:
    """Run one tile. `counters` are the ticket dispenser, then the finished tiles of each block.

    A step's phases sample the hidden units, sample the visible ones and, since a Potts group may
    span tiles, choose among its keys. Tickets go by step, phase, block of chains and tile.
    """
    blocks = tl.cdiv(visible.out.shape[0], _CHAINS)
    hidden_tiles = tl.cdiv(hidden.out.shape[1], _UNITS)
    visible_tiles = tl.cdiv(visible.out.shape[1], _UNITS)
    tiles_per_step = hidden_tiles + visible_tiles * (2 if kind.units == "potts" else 1)

    ticket = tickets.draw(counters)
    step, in_step = ticket // (blocks * tiles_per_step), ticket % (blocks * tiles_per_step)
    phase = (in_step // blocks >= hidden_tiles).to(tl.int32)
    phase += in_step // blocks >= hidden_tiles + visible_tiles
    earlier_tiles = tl.where(phase == 0, 0, hidden_tiles + (phase - 1) * visible_tiles)
    tiles = tl.where(phase == 0, hidden_tiles, visible_tiles)
    in_phase = in_step - blocks * earlier_tiles
    block, first_unit = in_phase // tiles, in_phase % tiles * _UNITS
    tile = _Tile(
        block * _CHAINS + tl.arange(0, _CHAINS)[:, None],
        first_unit,
        first_unit + tl.arange(0, _UNITS)[None, :],
        first_step + step.to(tl.int64),
        step == steps - 1,
    )

    finished = counters + 1 + block
    tickets.wait(finished, step * tiles_per_step + earlier_tiles)
    _run_tile(phase, tile, visible, hidden, chains, n_states, kind)
    tickets.finish(finished)


def gibbs(
    start: Tensor,
    weight: Tensor,
    visible_bias: Tensor,
    hidden_bias: Tensor,
    clamp: Tensor | None,
    beta: Tensor | None,
    seed: Tensor,
    steps: int,
    kind: str,
    n_states: int,
) -> tuple[Tensor, Tensor]:
    """Run chains from `start`, (chains, n_visible). Returns the last (visible, hidden)."""
    outputs = start.new_empty(start.shape), start.new_empty(len(start), weight.shape[1])
    weights = split_matrix(weight, _UNITS.value, _UNITS.value)
    visible_state = split_matrix(start, _CHAINS.value, _UNITS.value)
    hidden_state = weights.new_empty(1, visible_state.shape[1], weights.shape[2])
    visible, hidden = (
        _Layer(as_parts(state), as_parts(inputs), as_matrix(bias[None]), as_matrix(out))
        for state, inputs, bias, out in (
            (visible_state, weights.mT, visible_bias, outputs[0]),
            (hidden_state, weights, hidden_bias, outputs[1]),
        )
    )
    chains = _Chains(
        as_matrix(start),
        None if clamp is None else as_matrix(clamp.view(torch.uint8)),
        as_matrix(visible_bias[:0, None] if beta is None else beta[:, None]),
        as_matrix(start.new_empty(start.shape)) if kind == "potts" else None,
        seed,
    )
    is_binary = kind != "gaussian" and clamp is None
    compiled_for = constants(_Kind(kind, 1 if is_binary else PARTS.value))

    blocks = ceil_div(len(start), _CHAINS.value)
    visible_tiles, hidden_tiles = (ceil_div(count, _UNITS.value) for count in weight.shape)
    per_step = blocks * (hidden_tiles + visible_tiles * (2 if kind == "potts" else 1))
    steps_at_once = ceil_div(PROGRAMS_AT_ONCE, per_step)
    for first in range(0, steps, steps_at_once):
        count = min(steps_at_once, steps - first)
        counters = start.new_zeros(1 + blocks, dtype=torch.int32)
        run_chains[(count * per_step,)](
            visible,
            hidden,
            chains,
            counters,
            n_states,
            first,
            count,
            compiled_for,
            num_warps=_WARPS,
            num_stages=_STAGES,
            maxnreg=_REGISTERS,
        )
    return outputs
