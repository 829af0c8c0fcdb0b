"""The updates of `torch.optim.SGD`, `Adam` and `AdamW`."""

from mlfast.kernels.cpu.compiler.jit import jit, subroutine
from mlfast.kernels.cpu.gemm.tiles import panels
from mlfast.kernels.cpu.simd import Vector, float_format, sqrt, where
from mlfast.kernels.cpu.view import View


@jit
def _normal(moment: Vector) -> Vector:
    """The moment of a weight that gets no gradient decays to a denormal, which is slow."""
    return where(abs(moment) < float_format(moment).tiny, 0, moment)


@subroutine
def sgd(state: View, gradient: View, rule: View) -> None:
    """Update a block of weights. `rule` is the learning rate, weight decay and momentum."""
    lr, decay, momentum = tuple(rule[i] for i in range(3))
    for unit in range(state.shape[1]):
        weights, velocities = tuple(panels(state)[i, unit] for i in range(2))
        for index in range(len(weights)):
            slope = panels(gradient)[unit, index] + decay * weights[index]
            if momentum != 0:
                slope = velocities[index] = _normal(slope + momentum * velocities[index])
            weights[index] -= lr * slope


@subroutine
def adam(state: View, gradient: View, rule: View) -> None:
    """Update a block of weights. The bias corrections are already in `rate` and `eps`."""
    rate, decay, beta1, beta2, eps, shrink = tuple(rule[i] for i in range(6))
    for unit in range(state.shape[1]):
        weights, means, squares = tuple(panels(state)[i, unit] for i in range(3))
        for index in range(len(weights)):
            slope = panels(gradient)[unit, index] + decay * weights[index]
            mean = means[index] = _normal(beta1 * means[index] + (1 - beta1) * slope)
            square = squares[index] = _normal(beta2 * squares[index] + (1 - beta2) * slope * slope)
            weights[index] = shrink * weights[index] - rate * mean / (sqrt(square) + eps)
