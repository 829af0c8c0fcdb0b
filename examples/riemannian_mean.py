"""Classify EEG-like trials in the tangent space at the Riemannian mean of their covariances.

The channels are referenced to their average, as is usual, so every covariance is singular.
Shrinkage makes it positive definite, which its logarithm needs.
"""

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from mlfast import ops


def logarithms(matrices: Tensor, at: Tensor) -> Tensor:
    """Each matrix as a tangent vector at the point `at`, in coordinates where that is I."""
    whitening = ops.invsqrtm(at)
    return ops.logm(whitening @ matrices @ whitening)


def riemannian_mean(matrices: Tensor, steps: int = 20) -> Tensor:
    """The point at which the tangent vectors sum to 0."""
    mean = matrices.mean(0)
    for _ in range(steps):
        root = ops.sqrtm(mean)
        mean = root @ ops.expm(logarithms(matrices, mean).mean(0)) @ root
    return mean


torch.manual_seed(0)
trials, samples, channels = 600, 128, 16
labels = torch.arange(trials) % 2
sources = torch.randn(trials, samples, channels)
sources[labels == 1, :, 0] *= 0.6  # an imagined movement damps one rhythm
signals = sources @ torch.randn(channels, channels)
signals -= signals.mean(-1, keepdim=True)

ranks = torch.linalg.matrix_rank(ops.covariance(signals), hermitian=True)
print(f"rank of the plain covariances, of {channels}: {ranks.max()}")

covariances = ops.covariance(signals, shrinkage="oas")
train, test = slice(400), slice(400, None)
tangents = logarithms(covariances, riemannian_mean(covariances[train]))
print(f"length of the mean tangent vector: {tangents[train].mean(0).norm():.1e}")

features = tangents.flatten(1)
classifier = LogisticRegression().fit(features[train], labels[train])
print(f"test accuracy: {classifier.score(features[test], labels[test]):.3f}")
