"""The disk cache of compiled kernels.

Numba's own cache misses edits to a kernel's helpers and raises when no folder is writable.
"""

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba

from mlfast.kernels.cpu.target import CPU_FEATURES, CPU_NAME, VECTOR_BITS

_PACKAGE = "mlfast.kernels."
_COMPILER = "mlfast.kernels.cpu.compiler.entry"
_DIGEST_SIZE = hashlib.sha256().digest_size
_KEPT_SECONDS = 30 * 24 * 3600  # since an entry's last use


def cache_folder() -> Path:
    """Where compiled kernels are kept."""
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(root or os.path.expanduser("~/.cache"), "mlfast")  # noqa: PTH111  # Path's raises


@functools.cache
def _source_and_imports(name: str) -> tuple[bytes, set[str]]:
    """A digest of a module's source, and the kernel modules that it imports."""
    module: Any = sys.modules[name]
    words = module.__loader__.get_code(name).co_names
    named = {word for word in words if word.startswith(_PACKAGE)}
    named |= {f"{package}.{word}" for package in named for word in words}
    imports = {other for other in named if getattr(sys.modules.get(other), "__file__", None)}
    return hashlib.sha256(Path(module.__file__).read_bytes()).digest(), imports


def _fingerprint(module: str) -> bytes:
    """A digest of the tools, and of all source that the kernels of this module can call."""
    found, waiting = {}, [module, _COMPILER]
    while waiting:
        if (name := waiting.pop()) not in found:
            found[name], imports = _source_and_imports(name)
            waiting += imports
    tools = f"{numba.__version__} {llvmlite.__version__}".encode()
    return hashlib.sha256(b"".join([tools, *sorted(found.values())])).digest()


def _entry(kernel: Callable[..., None], signature: str) -> Path:
    """One file for each kernel, processor and installation: an edit or upgrade replaces it."""
    target = CPU_NAME, CPU_FEATURES.flatten(), VECTOR_BITS, numba.config.BOUNDSCHECK
    key = __file__, target, kernel.__module__, kernel.__qualname__, signature
    return cache_folder() / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.kernel"


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)


def _remove_unused() -> None:
    for entry in cache_folder().glob("*.kernel"):
        if entry.stat().st_mtime < time.time() - _KEPT_SECONDS:
            entry.unlink()


def cached(kernel: Callable[..., None], signature: str, build: Callable[[], bytes]) -> bytes:
    """Return the code of `kernel`. If it is missing, outdated or damaged, build it and store it."""
    if not kernel.__module__.startswith(_PACKAGE) or kernel.__closure__:
        return build()  # the fingerprint would not cover it
    path, fingerprint = _entry(kernel, signature), _fingerprint(kernel.__module__)
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        checksum, code = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
        if hashlib.sha256(fingerprint + code).digest() == checksum:
            with contextlib.suppress(OSError):  # the cache may be read-only
                path.touch()
            return code
    code = build()
    with contextlib.suppress(OSError):  # with nowhere to write, each process compiles for itself
        _write_atomically(path, hashlib.sha256(fingerprint + code).digest() + code)
        _remove_unused()
    return code
