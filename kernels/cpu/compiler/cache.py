"""The disk cache of compiled kernels.

Numba's own cache misses edits to a kernel's helpers and raises when no folder is writable.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import llvmlite
import numba

from mlfast.kernels.cpu.target import CPU_FEATURES, CPU_NAME, VECTOR_BITS

_SOURCES = Path(__file__).parents[2]
_DIGEST_SIZE = hashlib.sha256().digest_size


def cache_folder() -> Path:
    """Where compiled kernels are kept."""
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(root or os.path.expanduser("~/.cache"), "mlfast")  # noqa: PTH111  # Path's raises


@functools.cache
def _fingerprint() -> bytes:
    """A digest of everything that machine code depends on, other than the kernel's signature."""
    tools = (numba.__version__, llvmlite.__version__, numba.config.BOUNDSCHECK)
    digest = hashlib.sha256(repr((tools, CPU_NAME, CPU_FEATURES.flatten(), VECTOR_BITS)).encode())
    for source in sorted(_SOURCES.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)


def cached(kernel: Callable[..., None], signature: str, build: Callable[[], bytes]) -> bytes:
    """Return the code of `kernel`. If it is missing or damaged, build it and store it."""
    if not kernel.__module__.startswith("mlfast.kernels.") or kernel.__closure__:
        return build()  # the fingerprint would not cover it
    key = f"{kernel.__module__}.{kernel.__qualname__}{signature}"
    name = hashlib.sha256(_fingerprint() + key.encode()).hexdigest()
    path = cache_folder() / f"{name}.kernel"
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        checksum, code = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
        if hashlib.sha256(code).digest() == checksum:
            return code
    code = build()
    with contextlib.suppress(OSError):  # with nowhere to write, each process compiles for itself
        _write_atomically(path, hashlib.sha256(code).digest() + code)
    return code
