"""mlfast's own objects, as a public class name and a state. A file can name no other class but
scikit-learn's `Pipeline`.

The state of an object other than a module is what `__getstate__` returns, so the names in it are
part of the file format.
"""

import importlib
from typing import Any

from torch import nn

from mlfast.storage import modules

# Names stay valid when code moves. Each package is imported only if a file needs it.
PACKAGES = ("mlfast.estimators", "mlfast.models", "mlfast.nn", "mlfast.preprocessing")
_PIPELINE = "sklearn.pipeline.Pipeline"


def _public_class(name: str) -> type | None:
    package, _, member = name.rpartition(".")
    if package not in PACKAGES:
        return None
    module = importlib.import_module(package)
    kind = getattr(module, member) if member in module.__all__ else None
    return kind if isinstance(kind, type) else None


def _public_name(kind: type) -> str | None:
    if not kind.__module__.startswith("mlfast."):
        return None
    name = ".".join([*kind.__module__.split(".")[:2], kind.__name__])
    return name if _public_class(name) is kind else None


def _pipeline_state(pipeline: Any, place: str) -> dict[str, Any]:
    """All but its `memory`, which names a folder of pickles."""
    if len(steps := dict(pipeline.steps)) < len(pipeline.steps):
        raise TypeError(f"cannot save {place}: its steps must have different names")
    return {
        "steps": steps,
        "verbose": pipeline.verbose,
        "transform_input": pipeline.transform_input,
    }


def _pipeline(steps: dict[str, Any], verbose: bool, transform_input: Any) -> Any:
    from sklearn.pipeline import Pipeline

    return Pipeline(list(steps.items()), verbose=verbose, transform_input=transform_input)


def take_apart(value: Any, place: str) -> tuple[str, Any]:
    """Return the name of the class of `value`, and its state."""
    if f"{type(value).__module__}.{type(value).__qualname__}" == _PIPELINE:
        return _PIPELINE, _pipeline_state(value, place)
    name = _public_name(type(value))
    if isinstance(value, nn.Module):
        state = None if name is None else modules.state_of(value)
        if name is None or state is None:
            raise TypeError(
                f"cannot save {place}: only code can rebuild this {type(value).__name__}, which "
                "is not one of mlfast's models as it was constructed. Save its state_dict()"
            )
        return name, state
    if name is None:
        kind = type(value)
        raise TypeError(f"cannot save {place}: it holds a {kind.__module__}.{kind.__qualname__}")
    return name, value.__getstate__()


def put_together(name: str, state: Any) -> Any:
    """The inverse of `take_apart`."""
    if name == _PIPELINE:
        return _pipeline(**state)
    kind: Any = _public_class(name)
    if kind is None:
        raise ValueError(f"{name!r} is not a class that mlfast saves")
    if issubclass(kind, nn.Module):
        return modules.rebuild(kind, state)
    value = kind.__new__(kind)
    getattr(value, "__setstate__", vars(value).update)(state or {})
    return value
