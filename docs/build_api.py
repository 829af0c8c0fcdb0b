"""Prints docs/api.md, from the docstrings of the public names."""

import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

PACKAGES = (
    "mlfast",
    "mlfast.ops",
    "mlfast.nn",
    "mlfast.models",
    "mlfast.preprocessing",
    "mlfast.plots",
)


def _signature(function: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def _markdown(documented: Any) -> str:
    """The summary as text, and NumPy-style sections as they are written."""
    docstring = inspect.cleandoc(documented.__doc__)
    summary, *sections = re.split(r"\n\n(?=\w[\w ]*\n-{4,}\n)", docstring, maxsplit=1)
    return "\n\n".join([summary, *(f"```text\n{text}\n```" for text in sections)])


def _methods(kind: type) -> Iterator[str]:
    ours = [base for base in kind.__mro__ if base.__module__.startswith("mlfast")]
    members = {name: member for base in ours[::-1] for name, member in vars(base).items()}
    for name, member in members.items():
        function = getattr(member, "__func__", member)
        if (
            not name.startswith("_")
            and function.__doc__
            and name not in getattr(kind, "_fields", ())
        ):
            if inspect.isfunction(function) and function.__module__.startswith("mlfast"):
                yield f"**`{name}{_signature(function)}`** {_markdown(function)}"
            elif isinstance(member, property):
                yield f"**`{name}`** {_markdown(member)}"


def _entries() -> Iterator[str]:
    seen = set[Any]()
    for package in map(importlib.import_module, PACKAGES):
        yield f"## {package.__name__}"
        for name in package.__all__:
            value = getattr(package, name)
            if inspect.ismodule(value) or value in seen:
                continue
            seen.add(value)
            is_class = isinstance(value, type)
            call = "()" if is_class and issubclass(value, dict) else _signature(value)
            yield f"### {package.__name__}.{name}\n\n`{name}{call}`"
            yield _markdown(value)
            yield from _methods(value) if is_class else ()


if __name__ == "__main__":
    print(
        "# API reference",
        "`make docs` builds this page from the docstrings.",
        *_entries(),
        sep="\n\n",
    )
