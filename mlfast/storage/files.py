"""The file: safetensors, with a format version in its metadata and a JSON tree in its tensors."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlfast.storage.encoding import Decoder, Encoder

FORMAT_VERSION = 1
_VERSION_KEY = "mlfast_format"
_TREE = "tree"  # a tensor, because safetensors limits the size of metadata


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Write a model, estimator or preprocessor of mlfast, or a state_dict, to one file.

    Lists and dicts of those are saved too. If anything fails, a file at `path` is left as it was.

    Examples
    --------
    >>> import tempfile, mlfast
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(mlfast.models.RBM(6, 4), f"{folder}/rbm.safetensors")
    ...     load(f"{folder}/rbm.safetensors")
    RBM(6, 4, units='bernoulli')
    """
    encoder = Encoder()
    text = json.dumps(encoder.encode(obj, type(obj).__name__))
    tree = torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)
    _write(encoder.tensors | {_TREE: tree}, Path(path).resolve())


def load(path: str | os.PathLike[str], *, device: str | torch.device = "cpu") -> Any:
    """Read what `save` wrote, with its tensors on `device`. No code from the file is run.

    Raises
    ------
    ValueError
        If the file is damaged, is not mlfast's, or is from a newer mlfast.
    """
    tensors = _read(Path(path))
    try:
        tree = json.loads(np.asarray(tensors[_TREE]).tobytes())
        return Decoder(tensors, torch.device(device)).decode(tree)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is from a newer mlfast: {error}") from error


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    with tempfile.TemporaryDirectory(prefix=".mlfast-", dir=path.parent) as folder:
        draft, usual = Path(folder, "draft"), Path(folder, "usual")
        try:
            save_file(tensors, draft, {_VERSION_KEY: str(FORMAT_VERSION)})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        usual.touch()  # safetensors ignores the umask
        shutil.copymode(path if path.is_file() else usual, draft)
        draft.replace(path)


def _read(path: Path) -> dict[str, Tensor]:
    from safetensors import SafetensorError, safe_open

    path.open("rb").close()  # for Python's errors, which name the file and the cause
    try:
        with safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get(_VERSION_KEY, "")
            if not version.isdecimal():
                raise ValueError(f"{path} is a safetensors file, but mlfast.save did not write it")
            if int(version) > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has format version {version}, and this mlfast reads up to "
                    f"{FORMAT_VERSION}: upgrade mlfast"
                )
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, or mlfast.save did not write it: {error}"
        ) from error
