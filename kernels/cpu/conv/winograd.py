"""The transforms of Winograd's F(4 x 4, 3 x 3): 36 multiplications where a direct method has 144.

For a 6 x 6 input tile d and a filter g, the outputs are Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A, and for an
output gradient y, the filter's gradient is Gᵀ [(A y Aᵀ) ⊙ (Bᵀ d B)] G. A and G evaluate a
polynomial at the points (0, P, -P, Q, -Q, ∞), and Bᵀ is the transpose of interpolating from them.
"""

from collections.abc import Callable

from mlfast.kernels.cpu.compiler.jit import jit
from mlfast.kernels.cpu.view import View, local

KERNEL = 3
SPAN = 6  # the side of an input tile

# Exact in binary, and several times more accurate than the customary 1 and 2.
P, Q = 0.625, 1.5
P2, Q2, P3, Q3 = P**2, Q**2, P**3, Q**3
# The denominators of Lagrange interpolation at 0, ±P and ±Q, inverted. G takes them.
AT_0, AT_P, AT_Q = 1 / (P2 * Q2), 1 / (2 * P2 * (P2 - Q2)), 1 / (2 * Q2 * (Q2 - P2))

Transform = Callable[[View, View], None]


def _both_axes(transform: Transform, inputs: int, outputs: int) -> Transform:
    """Extend a transform M of a line to M x Mᵀ of a square."""

    @jit
    def square(source: View, target: View) -> None:
        half = local(source, outputs, inputs)
        for column in range(inputs):
            transform(source[:, column], half[:, column])
        for row in range(outputs):
            transform(half[row], target[row])

    return square


@jit
def _input_line(d: View, out: View) -> None:
    """Bᵀ d."""
    d0, d1, d2, d3, d4, d5 = tuple(d[i] for i in range(SPAN))
    even_p, odd_p = d4 - Q2 * d2, d3 - Q2 * d1
    even_q, odd_q = d4 - P2 * d2, d3 - P2 * d1
    out[0] = P2 * Q2 * d0 + (d4 - (P2 + Q2) * d2)
    out[1], out[2] = even_p + P * odd_p, even_p - P * odd_p
    out[3], out[4] = even_q + Q * odd_q, even_q - Q * odd_q
    out[5] = P2 * Q2 * d1 + (d5 - (P2 + Q2) * d3)


@jit
def _filter_line(g: View, out: View) -> None:
    """G g."""
    g0, g1, g2 = g[0], g[1], g[2]
    even_p, even_q = g0 + P2 * g2, g0 + Q2 * g2
    out[0] = AT_0 * g0
    out[1], out[2] = AT_P * (even_p + P * g1), AT_P * (even_p - P * g1)
    out[3], out[4] = AT_Q * (even_q + Q * g1), AT_Q * (even_q - Q * g1)
    out[5] = g2


@jit
def _output_line(m: View, out: View) -> None:
    """Aᵀ m."""
    even_p, odd_p, even_q, odd_q = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    out[0] = m[0] + even_p + even_q
    out[1] = P * odd_p + Q * odd_q
    out[2] = P2 * even_p + Q2 * even_q
    out[3] = P3 * odd_p + (Q3 * odd_q + m[5])


@jit
def _output_gradient_line(y: View, out: View) -> None:
    """A y."""
    y0, y1, y2, y3 = y[0], y[1], y[2], y[3]
    even_p, odd_p, even_q, odd_q = y0 + P2 * y2, y1 + P2 * y3, y0 + Q2 * y2, y1 + Q2 * y3
    out[0] = y0
    out[1], out[2] = even_p + P * odd_p, even_p - P * odd_p
    out[3], out[4] = even_q + Q * odd_q, even_q - Q * odd_q
    out[5] = y3


@jit
def _filter_gradient_line(m: View, out: View) -> None:
    """Gᵀ m."""
    even_p, even_q = AT_P * (m[1] + m[2]), AT_Q * (m[3] + m[4])
    out[0] = AT_0 * m[0] + even_p + even_q
    out[1] = P * AT_P * (m[1] - m[2]) + Q * AT_Q * (m[3] - m[4])
    out[2] = P2 * even_p + (Q2 * even_q + m[5])


transform_input = _both_axes(_input_line, SPAN, SPAN)
transform_filter = _both_axes(_filter_line, KERNEL, SPAN)
transform_output = _both_axes(_output_line, SPAN, SPAN - KERNEL + 1)
transform_output_gradient = _both_axes(_output_gradient_line, SPAN - KERNEL + 1, SPAN)
transform_filter_gradient = _both_axes(_filter_gradient_line, SPAN, KERNEL)
