"""cuSOLVER's batched eigensolver, called directly and through torch."""

import ctypes
import re
from ctypes import byref, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch

from benchmarks.race import same_values

_CHUNK = 1 << 14  # the largest power of two that cuSOLVER is known to accept
_WITH_VECTORS, _LOWER = 1, 0
_DATA_TYPES = {torch.float32: 0, torch.float64: 1}


def torch_eigh(matrices):
    """`torch.linalg.eigh`, in chunks that it accepts."""
    solved = [torch.linalg.eigh(chunk) for chunk in matrices.split(_CHUNK)]
    return solved[0] if len(solved) == 1 else tuple(map(torch.cat, zip(*solved, strict=True)))


def same_matrices(ours, theirs):
    """An `agree` for (values, vectors, ...), which multiplies out because signs differ."""

    def rebuilt(values, vectors, *rest):
        return values, vectors * values[..., None, :] @ vectors.mT, *rest

    same_values()(rebuilt(*ours), rebuilt(*theirs))


def _address(tensor):
    return c_void_p(tensor.data_ptr())


class XsyevBatched:
    """An `eigh` for matrices like these that keeps its workspace and reads no status back."""

    def __init__(self, like):
        torch.linalg.eigh(like[:2])  # loads torch's copy of the library
        loaded = re.search(r"/\S*libcusolver\.so\S*", Path("/proc/self/maps").read_text())
        self.library, self.handle, self.params = ctypes.CDLL(loaded[0]), c_void_p(), c_void_p()
        self._call("Create", byref(self.handle))
        self._call("CreateParams", byref(self.params))
        self._call("SetStream", self.handle, c_void_p(torch.cuda.current_stream().cuda_stream))

        sizes = [self._workspace_sizes(chunk) for chunk in like.split(_CHUNK)]
        on_device, on_host = map(max, zip(*sizes, strict=True))
        self.on_device = like.new_zeros(on_device, dtype=torch.uint8)
        self.on_host = torch.zeros(on_host, dtype=torch.uint8)
        self.status = like.new_zeros(_CHUNK, dtype=torch.int32)

    def _call(self, name, *arguments):
        if status := getattr(self.library, f"cusolverDn{name}")(*arguments):
            raise RuntimeError(f"cusolverDn{name} returned status {status}")

    def _problem(self, matrices, values):
        n, kind = c_int64(matrices.shape[-1]), _DATA_TYPES[matrices.dtype]
        options = self.handle, self.params, _WITH_VECTORS, _LOWER
        return *options, n, kind, _address(matrices), n, kind, _address(values), kind

    def _workspace_sizes(self, matrices):
        on_device, on_host = c_size_t(), c_size_t()
        problem = self._problem(matrices, matrices.new_empty(matrices.shape[:2]))
        sizes = byref(on_device), byref(on_host)
        self._call("XsyevBatched_bufferSize", *problem, *sizes, c_int64(len(matrices)))
        return on_device.value, on_host.value

    def __call__(self, matrices):
        rows, values = matrices.clone(), matrices.new_empty(matrices.shape[:2])
        for chunk, chunk_values in zip(rows.split(_CHUNK), values.split(_CHUNK), strict=True):
            self._call(
                "XsyevBatched",
                *self._problem(chunk, chunk_values),
                _address(self.on_device),
                c_size_t(len(self.on_device)),
                _address(self.on_host),
                c_size_t(len(self.on_host)),
                _address(self.status),
                c_int64(len(chunk)),
            )
        return values, rows.mT
