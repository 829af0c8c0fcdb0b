"""`mlfast bench`: whether `freeze` helps one model on this machine."""

import collections
import contextlib
import importlib
import importlib.util
import statistics
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor, nn

import mlfast
from mlfast.cli import peers
from mlfast.cli.peers import Run
from mlfast.cli.timing import take_turn

_ROUNDS = 7
_PROFILED_CALLS = 7


@contextlib.contextmanager
def _failing_as(what: str) -> Iterator[None]:
    """The model is the user's code, which can fail in any way."""
    try:
        yield
    except Exception as error:
        typer.echo(f"error: {what}: {_first_line(error)}", err=True)
        raise typer.Exit(1) from error


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _build(name: str) -> Any:
    if ":" in name and not name.startswith("hf"):
        module, function = name.split(":", 1)
        sys.path.insert(0, str(Path.cwd()))  # as `python -m` would
        return getattr(importlib.import_module(module), function)()
    if importlib.util.find_spec("torchvision"):
        from torchvision import models

        if name.lower() in models.list_models():
            return models.get_model(name)
    if importlib.util.find_spec("timm"):
        return importlib.import_module("timm").create_model(name.removeprefix("timm/"))
    raise LookupError("torchvision has no such model, and timm is not installed")


def _input_shape(model: nn.Module, size: str) -> list[int]:
    """One number is the side of an image, or a signal's length, for the first convolution."""
    sides = [int(side) for side in size.lower().replace(",", "x").split("x")]
    if min(sides) < 1:
        raise ValueError("sizes must be positive")
    convolutions = (m for m in model.modules() if isinstance(m, (nn.Conv1d, nn.Conv2d, nn.Conv3d)))
    first = next(convolutions, None)
    channels, axes = (3, 2) if first is None else (first.in_channels, len(first.kernel_size))
    if len(sides) > axes:
        return sides
    return [channels, *(sides * axes if len(sides) == 1 else sides)]


def _arrays(result: Any) -> list[Tensor]:
    if isinstance(result, (Mapping, tuple, list)):
        parts = result.values() if isinstance(result, Mapping) else result
        return [array for part in parts for array in _arrays(part)]
    return [torch.as_tensor(result).double()] if hasattr(result, "shape") else []


def _largest_error(result: Any, expected: Any) -> float:
    """Relative to the largest value of its output."""
    pairs = zip(_arrays(result), _arrays(expected), strict=True)
    errors = [(a - b).abs().max() / b.abs().max().clamp(1e-300) for a, b in pairs if b.numel()]
    return float(torch.stack(errors).max()) if errors else 0.0


def _print_race(contenders: dict[str, Run], expected: Any) -> None:
    errors = {name: _largest_error(run(), expected) for name, run in contenders.items()}
    rounds = [[take_turn(run) for run in contenders.values()] for _ in range(_ROUNDS)]
    seconds = [statistics.median(turns) for turns in zip(*rounds, strict=True)]
    print(f"\n{'':<14}{'time':>12}{'our speed-up':>14}{'largest error':>15}")
    for (name, error), taken in zip(errors.items(), seconds, strict=True):
        print(f"{name:<14}{1e3 * taken:>9.2f} ms{taken / seconds[0]:>13.2f}x{error:>15.0e}")


def _print_profile(run: Run) -> None:
    from mlfast.kernels.cpu.program import timing_jobs

    samples = collections.defaultdict[str, list[float]](list)
    for _ in range(_PROFILED_CALLS):
        with timing_jobs() as jobs:
            start = time.perf_counter()
            run()
            rest = time.perf_counter() - start - sum(seconds for _, seconds in jobs)
        samples["Python, and layers that run in torch"].append(rest)
        for label in {job.label for job, _ in jobs}:
            samples[label or "copies"].append(sum(t for job, t in jobs if job.label == label))
    kinds = {kind: statistics.median(times) for kind, times in samples.items()}
    total = sum(kinds.values())
    print("\nWhere our time goes")
    for kind, seconds in sorted(kinds.items(), key=lambda item: -item[1]):
        print(f"{seconds / total:>6.0%}  {kind}")


@torch.no_grad()
def _bench(name: str, batch: int, size: str) -> None:
    with _failing_as(f"cannot build {name}"):
        model = _build(name)
        if not isinstance(model, nn.Module):
            raise TypeError(f"it gives a {type(model).__name__}, not an nn.Module")
    with _failing_as(f"--size must be like 224, 480x640 or 3x480x640, got {size}"):
        shape = batch, *_input_shape(model.eval(), size)
    with _failing_as(f"cannot run {name} on an input of shape {shape}"):
        expected = model(x := torch.randn(shape))
    print(f"{name} on {'x'.join(map(str, shape))}, with {torch.get_num_threads()} threads")

    with _failing_as(f"cannot freeze {name}"):
        frozen, start = mlfast.freeze(model), time.perf_counter()
        frozen(x)
    print(f"The first call took {time.perf_counter() - start:.1f} s.")
    for path, note in mlfast.fusion_report(frozen).items():
        if note.startswith("keeps"):
            print(f"{path or 'The model'} {note}")

    contenders = {"mlfast": lambda: frozen(x)}
    for find in (peers.eager, peers.engines):
        try:
            found = find(model, x)
        except Exception as error:  # not every model can be exported
            print(f"Some peers cannot run it: {_first_line(error)}")
            continue
        for peer, run in found.items():
            with contextlib.suppress(RuntimeError):  # nor does every `view` survive channels-last
                run()
                contenders[peer] = run
    _print_race(contenders, expected)
    _print_profile(contenders["mlfast"])


def bench(
    name: Annotated[str, typer.Argument(help="A torchvision or timm model, or module:function.")],
    batch: Annotated[int, typer.Option(min=1, help="Inputs in one call.")] = 1,
    size: Annotated[str, typer.Option(help="Such as 224, 480x640 or 3x480x640.")] = "224",
) -> None:
    """Time a frozen model beside torch and each installed engine, and show where our time goes."""
    _bench(name, batch, size)
