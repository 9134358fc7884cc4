"""A long table, kept in one list so that its rows cost little memory."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar, overload

Row = TypeVar("Row", bound=tuple[Any, ...])


class Rows(Sequence[Row]):
    """Reads as a list of tuples. To add a row, append its values to `values`."""

    def __init__(self, width: int) -> None:
        self.values: list[Any] = []
        self._width = width
        self._end: int | None = None

    def so_far(self) -> "Rows[Row]":
        """A view of the rows that exist now. Rows never change, so nothing is copied."""
        view: Rows[Row] = Rows(self._width)
        view.values, view._end = self.values, len(self) * self._width
        return view

    def column(self, position: int) -> list[Any]:
        return self.values[position : self._end : self._width]

    def __len__(self) -> int:
        return (len(self.values) if self._end is None else self._end) // self._width

    def __iter__(self) -> Iterator[Row]:
        return zip(*[islice(self.values, self._end)] * self._width, strict=True)  # type: ignore[return-value]

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Any:
        starts = range(0, len(self.values) if self._end is None else self._end, self._width)[index]
        if isinstance(starts, int):
            return tuple(self.values[starts : starts + self._width])
        return [tuple(self.values[start : start + self._width]) for start in starts]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))
