"""Rounding of sizes, for ops and kernels alike. It imports nothing, so ops can use it freely."""


def ceil_div(count: int, size: int) -> int:
    """How many groups of `size` hold `count` items."""
    return (count + size - 1) // size


def round_up(count: int, size: int) -> int:
    """The smallest multiple of `size` that is at least `count`."""
    return ceil_div(count, size) * size
