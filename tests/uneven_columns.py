"""Tables whose columns are of very different size, and their true variances."""

import numpy as np
from scipy.linalg.lapack import dgejsv

# The largest column's size, by dtype: each is past what squares in that dtype can hold.
KINDS = {
    "price first": {np.float32: 1e5, np.float64: 1e9},
    "nanoseconds last": {np.float32: 1e9, np.float64: 1e17},
    "three large": {np.float32: 1e6, np.float64: 1e12},
    "net and gross": {np.float32: 1e3, np.float64: 1e9},
    "graded": {np.float32: 1e6, np.float64: 1e12},
    "large direction": {np.float32: 1e3, np.float64: 1e9},
}


def uneven_table(kind, n, d, dtype):
    random, size = np.random.default_rng(0), KINDS[kind][dtype]
    X = 0.02 * random.normal(size=(n, 3)) @ random.normal(size=(3, d))
    X += 0.5 + 0.01 * random.normal(size=(n, d))
    large = random.uniform(0, size, (n, 3))
    if kind == "price first":
        X[:, 0] = large[:, 0]
    elif kind == "nanoseconds last":
        X[:, -1] = np.sort(large[:, 0])
    elif kind == "three large":
        X[:, [d // 2, 1, -1]] = large * [1, 1e-2, 1e-4]
    elif kind == "net and gross":
        X[:, 1], X[:, -2] = large[:, 0], 1.2 * large[:, 0] + random.normal(size=n)
    elif kind == "graded":
        X = random.normal(size=(n, d)) * random.permutation(np.geomspace(size, 1e-2, d))
    else:
        X = 30 * X + large[:, :1] * random.normal(size=d) / d**0.5
    return X.astype(dtype)


def true_variances(X):
    """By LAPACK's Jacobi SVD, which is accurate whatever the sizes of the rows and the columns."""
    centred = X.astype(float) - X[0]
    centred -= centred.mean(0)
    tall = centred if len(X) >= X.shape[1] else centred.T
    values, _, _, work, _, _ = dgejsv(tall, joba=2, jobu=3, jobv=3, jobr=0, jobt=0, jobp=1)
    return (values * work[0] / work[1]) ** 2 / (len(X) - 1)
