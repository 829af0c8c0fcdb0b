"""Where the CPU kernels cannot load, everything runs on its reference."""

from tests.backends import run_python

# Neither Numba nor LLVM can be imported, and POSIX's functions are gone, as on Windows.
PROGRAM = """
import os, sys, warnings
import numpy as np, sklearn.decomposition, torch, torch._dynamo
sys.modules["numba"] = sys.modules["llvmlite"] = None
del os.sysconf, os.register_at_fork

import mlfast
from mlfast import ops, preprocessing
from mlfast.cli.info import info
from tests.ops.calls import OPS, make

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for op in OPS:
        for name in list(op.samples)[:3]:
            results = op(*make(op, name, torch.float32, grad=True))
            if not op.is_random:
                results[0].sum().backward()
    images, X = torch.rand(8, 16, 24, 24), np.random.rand(500, 400).astype("float32")
    model = torch.nn.Sequential(torch.nn.Conv2d(16, 32, 3), torch.nn.BatchNorm2d(32))
    mlfast.fuse(model)(images).sum().backward()
    torch.testing.assert_close(mlfast.freeze(model)(images), model.eval()(images))
    for estimator in (mlfast.PCA(2), mlfast.KernelPCA(2), mlfast.BernoulliRBM(8, n_iter=1)):
        estimator.fit_transform(preprocessing.MinMaxScaler().fit_transform(X))
    preprocessing.ImagePreprocessor(8).fit_transform((255 * images[:, :3]).byte())
    trainer = mlfast.Trainer(mlfast.models.MLP(400, [8], 2), epochs=1, progress=False)
    trainer.fit((X, np.arange(500) % 2))
print("warnings:", sum("CPU kernels" in str(warning.message) for warning in caught))
info()
"""


def test_everything_runs_with_one_warning_and_info_says_why():
    printed = run_python("-c", PROGRAM)
    assert "warnings: 1\n" in printed
    assert "not usable: its kernels do not load: " in printed
    assert "llvmlite" in printed
