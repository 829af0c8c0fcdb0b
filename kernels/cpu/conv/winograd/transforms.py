"""The transforms of Winograd's F(4 x 4, 3 x 3) and F(2 x 2, 5 x 5).

Both take 36 multiplications a tile, where a direct method takes 144 or 100. For a 6 x 6 input tile
d, a filter g and an output gradient y:

    outputs           = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A
    filter's gradient = Gᵀ [(A y Aᵀ) ⊙ (Bᵀ d B)] G

A and G evaluate a polynomial at the points (0, P, -P, Q, -Q, ∞), and Bᵀ is the transpose of
interpolating from them.
"""

from collections.abc import Callable

from mlfast.kernels.convolution import Problem
from mlfast.kernels.cpu.compiler.jit import jit, specialized
from mlfast.kernels.cpu.compiler.unroll import unrolled
from mlfast.kernels.cpu.conv.strips import fits_strips
from mlfast.kernels.cpu.view import View, local
from mlfast.kernels.sizes import ceil_div

SPAN = 6  # the side of an input tile

# Exact in binary, and several times more accurate than the customary 1 and 2.
P, Q = 0.625, 1.5
P2, Q2 = P**2, Q**2
_POWERS_OF_P, _POWERS_OF_Q = (tuple(point**power for power in range(SPAN)) for point in (P, Q))

# Factors for the points 0, ±P and ±Q. G takes the denominators of Lagrange interpolation.
_FOR_A = (1.0, 1.0, 1.0)
_FOR_G = (1 / (P2 * Q2), 1 / (2 * P2 * (P2 - Q2)), 1 / (2 * Q2 * (Q2 - P2)))

Transform = Callable[[View, View], None]


@jit
def tile_size(kernel: int) -> int:
    """The side of an output tile."""
    return SPAN - kernel + 1


def supports(problem: Problem) -> bool:
    """Whether these transforms apply."""
    return fits_strips(problem) and problem.stride == (1, 1) and problem.kernel in ((3, 3), (5, 5))


def tile_count(problem: Problem) -> int:
    """How many tiles cover the outputs."""
    side, (rows, columns) = tile_size(problem.kernel[0]), problem.out_size
    return problem.images * ceil_div(rows, side) * ceil_div(columns, side)


def _both_axes(line: Transform, inputs: int, outputs: int) -> Transform:
    """Extend a transform M of a line to M x Mᵀ of a square."""

    @jit
    def square(source: View, target: View) -> None:
        half = local(source, outputs, inputs)
        for column in unrolled(inputs):
            line(source[:, column], half[:, column])
        for row in unrolled(outputs):
            line(half[row], target[row])

    return square


@jit
def input_line(d: View, out: View) -> None:
    """Bᵀ d."""
    d0, d1, d2, d3, d4, d5 = tuple(d[i] for i in range(SPAN))
    even_p, odd_p = d4 - Q2 * d2, d3 - Q2 * d1
    even_q, odd_q = d4 - P2 * d2, d3 - P2 * d1
    out[0] = P2 * Q2 * d0 + (d4 - (P2 + Q2) * d2)
    out[1], out[2] = even_p + P * odd_p, even_p - P * odd_p
    out[3], out[4] = even_q + Q * odd_q, even_q - Q * odd_q
    out[5] = P2 * Q2 * d1 + (d5 - (P2 + Q2) * d3)


def _evaluation(terms: int, factors: tuple[float, float, float]) -> Transform:
    """A or G, for polynomials of `terms` coefficients."""
    at_0, at_p, at_q = factors

    @jit
    def line(coefficients: View, out: View) -> None:
        c = tuple(coefficients[power] for power in range(terms))
        even_p, odd_p, even_q, odd_q = c[0], c[1], c[0], c[1]
        for power in unrolled(2, terms, 2):
            even_p += _POWERS_OF_P[power] * c[power]
            even_q += _POWERS_OF_Q[power] * c[power]
        for power in unrolled(3, terms, 2):
            odd_p += _POWERS_OF_P[power - 1] * c[power]
            odd_q += _POWERS_OF_Q[power - 1] * c[power]
        out[0] = at_0 * c[0]
        out[1], out[2] = at_p * (even_p + P * odd_p), at_p * (even_p - P * odd_p)
        out[3], out[4] = at_q * (even_q + Q * odd_q), at_q * (even_q - Q * odd_q)
        out[5] = c[terms - 1]

    return line


def _transposed_evaluation(terms: int, factors: tuple[float, float, float]) -> Transform:
    """Aᵀ or Gᵀ."""
    at_0, at_p, at_q = factors

    @jit
    def line(values: View, out: View) -> None:
        m = tuple(values[point] for point in range(SPAN))
        by_parity_p = at_p * (m[1] + m[2]), at_p * (m[1] - m[2])
        by_parity_q = at_q * (m[3] + m[4]), at_q * (m[3] - m[4])
        for power in unrolled(terms):
            out[power] = (
                _POWERS_OF_P[power] * by_parity_p[power % 2]
                + _POWERS_OF_Q[power] * by_parity_q[power % 2]
            )
        out[0] += at_0 * m[0]
        out[terms - 1] += m[5]

    return line


transform_input = _both_axes(input_line, SPAN, SPAN)


def _to_points(terms: int, factors: tuple[float, float, float]) -> Transform:
    return _both_axes(_evaluation(terms, factors), terms, SPAN)


def _from_points(terms: int, factors: tuple[float, float, float]) -> Transform:
    return _both_axes(_transposed_evaluation(terms, factors), SPAN, terms)


# These take the kernel's side, a `Constant`, before their two views.
transform_filter = specialized(lambda kernel: _to_points(kernel, _FOR_G))
transform_output = specialized(lambda kernel: _from_points(tile_size(kernel), _FOR_A))
transform_output_gradient = specialized(lambda kernel: _to_points(tile_size(kernel), _FOR_A))
transform_filter_gradient = specialized(lambda kernel: _from_points(kernel, _FOR_G))
filter_line = specialized(lambda kernel: _evaluation(kernel, _FOR_G))
output_line = specialized(lambda kernel: _transposed_evaluation(tile_size(kernel), _FOR_A))
