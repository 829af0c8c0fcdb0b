"""A user's table, as columns that have names."""

import collections
import contextlib
import copy
import functools
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlfast.arrays import as_tensor
from mlfast.ops.columns.mapping import InfiniteValueError
from mlfast.ops.columns.summary import WIDE_INTEGERS, Summary, extremes, summarise
from mlfast.preprocessing.folding import fold
from mlfast.preprocessing.tabular import values
from mlfast.preprocessing.tabular.dates import Order
from mlfast.preprocessing.tabular.frames import LARGEST_EXACT, frame_or_matrix, is_frame
from mlfast.tables import Table

_WIDE_INTEGERS = (torch.int32, torch.uint32, torch.int64, torch.uint64)  # too wide for float32
_COARSE = 1e-12  # a range of this share of its values has only some thousand steps in float64


class Columns:
    """Holds a DataFrame or a tensor, and converts one to the other only when asked.

    The tensor is of floats, or of integers that floats might round.
    """

    def __init__(self, X: Any, min_rows: int = 1) -> None:
        data, has_names = frame_or_matrix(X)
        self.is_tensor = isinstance(X, Tensor)
        if not is_frame(data):
            table = Table(data, min_rows, accept_sparse=False)
            data = data if self.is_tensor else as_tensor("X", table.values)
            if data.dtype not in _WIDE_INTEGERS:
                data = data.to(table.dtype) if self.is_tensor else table.dense()
        elif len(data) < min_rows or data.shape[1] == 0:
            raise ValueError(f"X must have a column and {min_rows} row(s), got shape {data.shape}")
        self.data = data
        self.names = list(map(str, data.columns.tolist())) if has_names else None
        self._positions: Sequence[int] = range(data.shape[1])  # in the user's table
        self._date_orders = dict[int, Order]()  # by those positions, and shared with each part

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.data.shape[1]

    @property
    def _by_position(self) -> Any:
        return self.data if isinstance(self.data, Tensor) else self.data.iloc

    def name(self, index: int) -> str:
        """A column's name, or scikit-learn's name for its position."""
        return f"x{self._positions[index]}" if self.names is None else self.names[index]

    def series(self) -> Iterator[tuple[str, Any]]:
        """Each column's name, and its values as a pandas Series."""
        frame = self.data
        if isinstance(frame, Tensor):
            frame = values.pandas().DataFrame(frame.clone().numpy(force=True), copy=False)
        return ((self.name(index), column) for index, (_, column) in enumerate(frame.items()))

    # Choosing columns

    def find(self, wanted: Sequence[str | int]) -> list[int]:
        """The positions of columns. A name may differ in case and spacing, if only one fits."""
        wanted = [wanted] if isinstance(wanted, str) else wanted
        exact, folded = (collections.defaultdict[str, list[int]](list) for _ in range(2))
        for index in range(self.width):
            exact[self.name(index)].append(index)
        if not exact.keys() >= set(wanted):
            for name in exact.keys() - set(wanted):
                folded[fold(name)] += exact[name]

        def position(name: str | int) -> int:
            if isinstance(name, (bool, np.bool_)):
                raise TypeError("columns must be given by name or position, got a boolean mask")
            matches = exact.get(str(name)) or folded.pop(fold(str(name)), None)
            if not matches and not isinstance(name, str) and -self.width <= name < self.width:
                return int(name) % self.width
            if not matches:
                present = [*map(self.name, range(min(self.width, 20)))]
                raise ValueError(f"X has no column {name!r}; its columns begin with {present}")
            if len(matches) > 1:
                raise ValueError(f"X has {len(matches)} columns named {name!r}: rename them")
            return matches[0]

        return [*map(position, wanted)]

    def take(self, indices: list[int]) -> "Columns":
        """These columns, in this order."""
        if indices == list(range(self.width)):
            return self
        part = self.holding(self._by_position[:, indices])
        part.names = self.names and [self.names[index] for index in indices]
        part._positions = [self._positions[index] for index in indices]
        return part

    def blanked(self, indices: list[int]) -> "Columns":
        """The same table, with these columns missing throughout."""
        if not indices:
            return self
        if isinstance(self.data, Tensor):
            where = torch.tensor(indices, device=self.data.device)
            return self.holding(self.numbers.index_fill(1, where, np.nan))
        frame = self.data.copy(deep=False)
        for index in indices:
            frame.isetitem(index, np.float32(np.nan))
        return self.holding(frame)

    def holding(self, data: Any) -> "Columns":
        """Columns of the same names, with other contents."""
        other = copy.copy(self)
        other.data = data
        vars(other).pop("_converted", None)
        return other

    # Reading values

    @functools.cached_property
    def _converted(self) -> tuple[Tensor, dict[int, str]]:
        if isinstance(self.data, Tensor):
            if self.data.dtype not in _WIDE_INTEGERS:
                return self.data, {}
            return self.data.double() if self.is_tensor else Table(self.data.numpy()).dense(), {}
        dtypes = set(self.data.dtypes.tolist())
        is_single = all(d.kind == "f" and getattr(d, "itemsize", 0) == 4 for d in dtypes)
        dtype = np.float32 if is_single else np.float64
        if all(isinstance(d, np.dtype) and d.kind in "biuf" for d in dtypes):
            return as_tensor("X", self.data.to_numpy(dtype)), {}
        matrix, times = np.empty(self.data.shape, dtype, order="F"), dict[int, str]()
        for index, (name, column) in enumerate(self.series()):
            position = self._positions[index]
            known = self._date_orders.get(position)
            kind, matrix[:, index], order = values.to_numbers(name, column, known)
            if order is not None:
                self._date_orders[position] = order
            if kind != "numbers":
                times[index] = kind
        return torch.from_numpy(matrix), times

    @property
    def numbers(self) -> Tensor:
        """The table as float32 or float64, with NaN where a value is missing. For reading only."""
        return self._converted[0]

    @property
    def operand(self) -> Tensor:
        """`numbers`, or integers that the column ops read as those without a copy."""
        is_read_as_it_is = isinstance(self.data, Tensor) and self.data.dtype in WIDE_INTEGERS
        return self.data if is_read_as_it_is else self.numbers

    @property
    def time_columns(self) -> dict[int, str]:
        """The positions of the "dates" and "durations", which `numbers` gives in seconds."""
        return {} if isinstance(self.data, Tensor) else self._converted[1]

    @property
    def date_orders(self) -> dict[int, Order]:
        """Whether the day or the month leads, in the columns of text that have shown it so far."""
        known = self._date_orders
        places = enumerate(self._positions) if known else ()
        return {index: known[position] for index, position in places if position in known}

    def assume_date_orders(self, orders: dict[int, Order]) -> None:
        """Read these columns' dates as those of an earlier table were."""
        self._date_orders.update({self._positions[index]: orders[index] for index in orders})

    def is_missing(self) -> Tensor:
        """Where the table holds nothing."""
        if isinstance(self.data, Tensor):
            return self.data.isnan()
        return torch.from_numpy(np.stack([values.is_missing(*pair) for pair in self.series()]).T)

    def is_empty_row(self) -> Tensor:
        """Whether each row holds nothing. Only those that begin with a gap are read to the end."""
        is_empty = self.take([0]).is_missing()[:, 0].cpu()
        rows = is_empty.nonzero()[:, 0].numpy()
        if len(rows) > 0:
            is_empty[rows] = self.holding(self._by_position[rows]).is_missing().all(1).cpu()
        return is_empty

    def summary(self) -> Summary:
        """Summarise `numbers`. Raises if one is infinite."""
        summary = summarise(self.operand)
        self._check_extremes(summary.minimum, summary.maximum)
        return summary

    def extremes(self) -> tuple[Tensor, Tensor]:
        """The minimum and the maximum of `summary`."""
        low, high = extremes(self.operand)
        self._check_extremes(low, high)
        return low, high

    def _check_extremes(self, low: Tensor, high: Tensor) -> None:
        """Refuse Inf, and integers that differ mostly in the digits that float64 rounds away."""
        largest = max(-float(low.min()), float(high.max()))
        if largest == np.inf:
            raise self._inf_error()
        if largest < LARGEST_EXACT:
            return
        is_coarse = (high.abs() >= LARGEST_EXACT) & (high - low < _COARSE * high.abs())
        for index in is_coarse.nonzero()[:, 0].tolist():
            name, column = next(self.take([index]).series())
            exact = values.distinct(name, column)[1]
            if (
                any(isinstance(v, Integral) and int(v) != float(v) for v in exact)
                and len(exact) > 1
            ):
                raise ValueError(
                    f"column {name!r} holds integers such as {exact[0]}, whose differences float64 "
                    "would round away: subtract an offset, or encode them as categories"
                )

    @contextlib.contextmanager
    def naming_inf(self) -> Iterator[None]:
        """Say where the Inf is that an op finds in `numbers`."""
        try:
            yield
        except InfiniteValueError:
            raise self._inf_error() from None

    def _inf_error(self) -> ValueError:
        """The error that names an infinite value, of which there must be one."""
        row, index = divmod(int(self.numbers.isinf().byte().argmax()), self.width)
        return infinite_value(self.name(index), float(self.numbers.detach()[row, index]), row)

    def like(self, result: Tensor) -> Any:
        """`result` as a tensor if one came in, and else as an array."""
        return result.to(self.data.device) if self.is_tensor else result.numpy()


def infinite_value(name: str, value: float, row: int) -> ValueError:
    """The error for Inf in a column."""
    return ValueError(
        f"column {name!r} holds {value} in row {row}: use NaN if the value is missing"
    )
