"""Matrix products of tiles, and the split that lets tensor cores multiply in full precision."""

import triton
import triton.language as tl

from mlfast.kernels.gpu.constants import IS_INTERPRETED

# Leading bits of a float32.
_SIGN_AND_EXPONENT = tl.constexpr(0xFF800000)
_BFLOAT16 = tl.constexpr(0xFFFF0000)
_TF32 = tl.constexpr(0xFFFFE000)

PARTS = tl.constexpr(3)  # of 8 significant bits each


@triton.jit
def _cut(x: tl.tensor, kept_bits: tl.constexpr) -> tl.tensor:
    return (x.to(tl.uint32, bitcast=True) & kept_bits).to(tl.float32, bitcast=True)


@triton.jit
def _operand(x: tl.tensor, allow_tf32: tl.constexpr) -> tl.tensor:
    if allow_tf32:
        # Tensor cores cut the last bits off, which shrinks every sum. Half a unit makes that round.
        x += _cut(x, _SIGN_AND_EXPONENT) * 2.0**-11
    if IS_INTERPRETED:  # it knows no TF32, and multiplies bfloat16's bit patterns as integers
        x = _cut(x, _TF32) if allow_tf32 else x.to(tl.float32)
    return x


@triton.jit
def dot(
    left: tl.tensor, right: tl.tensor, total: tl.tensor, allow_tf32: tl.constexpr = False
) -> tl.tensor:
    """`total + left @ right`, summed in float32."""
    left, right = _operand(left, allow_tf32), _operand(right, allow_tf32)
    return tl.dot(left, right, total, input_precision="tf32" if allow_tf32 else "ieee")


@triton.jit
def split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Three bfloat16 tiles, largest first, whose sum is exactly the finite float32 tile `x`."""
    high = _cut(x, _BFLOAT16)  # unlike rounding, this cannot overflow
    middle = _cut(x - high, _BFLOAT16)
    low = (x - high) - middle
    return high.to(tl.bfloat16), middle.to(tl.bfloat16), low.to(tl.bfloat16)


@triton.jit
def precise_cross_product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """`leftᵀ @ right` for float32, from those products of their parts that float32 can tell."""
    left_parts, right_parts = split(left), split(right)
    total = tl.zeros((left.shape[1], right.shape[1]), tl.float32)
    for smallness in tl.static_range(PARTS - 1, -1, -1):
        for part in tl.static_range(smallness + 1):
            total = dot(left_parts[part].T, right_parts[smallness - part], total)
    return total
