"""Cuts a long search into parts, between which its caller hears how far it has come."""

from collections.abc import Callable, Iterator

#: Is told how many more rows are done.
type Progress = Callable[[int], object]

_ROWS = 1 << 14  # enough to keep many threads busy


def in_parts(count: int, progress: Progress) -> Iterator[slice]:
    """Slices that cover `range(count)`."""
    parts = max(1, count // _ROWS)
    for part in range(parts):
        start, end = count * part // parts, count * (part + 1) // parts
        yield slice(start, end)
        progress(end - start)
