"""Prints each op's largest float32 error over its test samples, beside stock PyTorch's.

Usage: python -m benchmarks.rounding
"""

import torch
from torch.utils._pytree import tree_leaves

import mlfast
from tests.ops.calls import DIFFERENTIABLE, doubled, make


def error(results, exact):
    pairs = zip(tree_leaves(results), tree_leaves(exact), strict=True)
    return max(float((result - truth).norm() / truth.norm()) for result, truth in pairs)


def main():
    torch.manual_seed(0)
    for op in DIFFERENTIABLE:
        ours, theirs = [], []
        for name in op.samples:
            tensors, options = make(op, name, torch.float32)
            exact = op.oracle(**doubled(tensors), **options)
            with mlfast.use_backend("numba"):
                ours.append(error(op(tensors, options), exact))
            theirs.append(error(op.oracle(**tensors, **options), exact))
        print(f"| `{op.name}` | {max(ours):.1e} | {max(theirs):.1e} |")


if __name__ == "__main__":
    main()
