"""The file: safetensors, with a format version, a JSON tree and a checksum in its metadata."""

import json
import os
import shutil
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlfast.storage.encoding import Decoder, Encoder

FORMAT_VERSION = 2
_VERSION, _TREE, _CHECKSUM = "mlfast_format", "mlfast_tree", "mlfast_crc32"
_LONGEST_METADATA = 1 << 24  # safetensors limits its header to 100 MB, so a longer tree is a tensor


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Write a model, estimator or preprocessor of mlfast, or a state_dict, to one file.

    Lists, dicts and scikit-learn Pipelines of those are saved too. If anything fails, a file at
    `path` is left as it was.

    Examples
    --------
    >>> import tempfile, mlfast
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(mlfast.models.RBM(6, 4), f"{folder}/rbm.safetensors")
    ...     load(f"{folder}/rbm.safetensors")
    RBM(6, 4, units='bernoulli')
    """
    encoder = Encoder(reserved_names=[_TREE, "__metadata__"])
    tree = json.dumps(encoder.encode(obj, type(obj).__name__))
    tensors, metadata = encoder.tensors, {"format": "pt", _VERSION: str(FORMAT_VERSION)}
    if len(tree) <= _LONGEST_METADATA:
        metadata[_TREE] = tree
    else:
        tensors[_TREE] = torch.frombuffer(bytearray(tree, "ascii"), dtype=torch.uint8)
    _write(tensors, metadata | {_CHECKSUM: _checksum(tensors, metadata)}, Path(path))


def load(path: str | os.PathLike[str], *, device: str | torch.device = "cpu") -> Any:
    """Read what `save` wrote, with its tensors on `device`. No code from the file is run.

    Raises
    ------
    ValueError
        If the file is damaged, is not mlfast's, or is from a newer mlfast.
    """
    tensors, metadata = _read(Path(path))
    is_format_1 = metadata == {_VERSION: "1"}  # which has no checksum
    if not is_format_1 and metadata.pop(_CHECKSUM, None) != _checksum(tensors, metadata):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    try:
        tree = metadata.get(_TREE) or bytes(_memory(tensors["tree" if is_format_1 else _TREE]))
        return Decoder(tensors, torch.device(device)).decode(json.loads(tree))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is from a newer mlfast: {error}") from error


def _memory(dense: Tensor) -> memoryview:
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data


def _checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    header = {name: [str(tensor.dtype), tensor.shape] for name, tensor in tensors.items()}
    checksum = zlib.crc32(json.dumps([metadata, header], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = (
            zlib.crc32(_memory(tensors[name]), checksum) if tensors[name].numel() else checksum
        )
    return f"{checksum:08x}"


def _check_regular(path: Path) -> None:
    """Renaming would replace a pipe or a device, and reading one may never end."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder: name a file")
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is a pipe, a socket or a device: name a regular file")


def _write(tensors: dict[str, Tensor], metadata: dict[str, str], path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    _check_regular(path)
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    with tempfile.TemporaryDirectory(prefix=".mlfast-", dir=path.parent) as folder:
        draft, usual = Path(folder, "draft"), Path(folder, "usual")
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        usual.touch()  # safetensors ignores the umask
        shutil.copymode(path if path.is_file() else usual, draft)
        draft.replace(path)


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    from safetensors import SafetensorError, safe_open

    _check_regular(path)
    path.open("rb").close()  # for Python's errors, which name the file and the cause
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = metadata.get(_VERSION, "")
            if not version.isdecimal():
                raise ValueError(f"{path} is a safetensors file, but mlfast.save did not write it")
            if int(version) > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has format version {version}, and this mlfast reads up to "
                    f"{FORMAT_VERSION}: upgrade mlfast"
                )
            return {name: file.get_tensor(name) for name in file.keys()}, metadata  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, or mlfast.save did not write it: {error}"
        ) from error
