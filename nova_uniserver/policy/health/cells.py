"""Remembers the memory cells that have failed, and chooses the pages to retire.

A page is retired after one error that ECC could not correct, or after two errors in
that page or in its row. The hardware does not say which pages a row has, so only those
that have shown an error are retired.
"""

import dataclasses
import enum
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from nova_uniserver.policy.errors import Address, Component, ErrorCount, Place, Severity
from nova_uniserver.policy.prediction import Cell

#: So many cells are remembered. The one that has been quiet for longest goes first.
MAX_CELLS = 256
PAGE_SIZE = 4096
#: The errors in one page or row after which it is retired.
REPEATS = 2
# So many errors of a cell are counted at most, which the state file can hold.
_MOST = 10**9


class Obstacle(enum.StrEnum):
    """Why a page that should be retired is still in use."""

    REFUSED = "the kernel has not retired it"
    CAP = "max_pages are retired already"


@dataclasses.dataclass(frozen=True, slots=True)
class Page:
    """A page that the host keeps out of use."""

    address: Address
    part: str = ""
    #: The last attempt to retire it has failed.
    refused: bool = False


@dataclasses.dataclass(frozen=True, slots=True)
class FaultMap:
    #: The cell with the latest error is the last.
    cells: tuple[Cell, ...] = ()
    pages: tuple[Page, ...] = ()


class PageInUse(NamedTuple):
    page: Page
    obstacle: Obstacle


class Observation(NamedTuple):
    faults: FaultMap
    #: The errors again. A corrected one counts 1 in a new cell that is in use, else 0.
    news: Sequence[ErrorCount]
    #: A page that has just had an error, and that cannot be retired.
    in_use: PageInUse | None


def observe(
    faults: FaultMap, errors: Sequence[ErrorCount], now: float, max_pages: int
) -> Observation:
    """Add one poll's errors to the map. With max_pages 0, no page is retired."""
    if not any(map(_cell_of, errors)):
        return Observation(faults, errors, None)
    cells = {_key(each.part, each.place): each for each in faults.cells}
    pages = {each.address: each for each in faults.pages}
    news, in_use = [], None
    for error in errors:
        if not (place := _cell_of(error)):
            news.append(error)
            continue
        known = cells.pop(key := _key(error.part, place), None)
        cells[key] = cell = _with_error(known, error, place, now)
        if len(cells) > MAX_CELLS:
            del cells[next(iter(cells))]
        corrected, retired = error.severity is Severity.CORRECTED, False
        if max_pages and (address := _page(cell.place)) is not None:
            if address not in pages:
                due = _due(cell, cells.values(), at_once=not corrected)
                for each in due:
                    if len(pages) < max_pages:
                        pages.setdefault(each.address, each)
                if due and address not in pages:
                    in_use = PageInUse(due[0], Obstacle.CAP)
            if page := pages.get(address):
                retired = not page.refused
                in_use = in_use if retired else PageInUse(page, Obstacle.REFUSED)
        count = int(not (known or retired)) if corrected else error.count
        news.append(dataclasses.replace(error, count=count))
    after = FaultMap(tuple(cells.values()), tuple(pages.values()))
    return Observation(after, news, in_use)


def is_retired(faults: FaultMap, error: ErrorCount) -> bool:
    """Return whether the error is in a retired page, or in a row that is retired."""
    retired = {each.address for each in faults.pages if not each.refused}
    if not (place := _cell_of(error)):
        return False
    row = _row(error.part, place)
    same = [c for c in faults.cells if row and _row(c.part, c.place) == row]
    return _page(place) in retired or (
        sum(each.errors for each in same) >= REPEATS
        and all(_page(each.place) in retired for each in same)
    )


def with_refusal(faults: FaultMap, address: int, *, refused: bool) -> FaultMap:
    """Return the map after an attempt to retire one of its pages."""
    pages = (
        dataclasses.replace(each, refused=refused) if each.address == address else each
        for each in faults.pages
    )
    return FaultMap(faults.cells, tuple(pages))


def without_parts(faults: FaultMap, parts: Collection[str]) -> FaultMap:
    return FaultMap(
        tuple(each for each in faults.cells if each.part not in parts),
        tuple(each for each in faults.pages if each.part not in parts),
    )


def _cell_of(error: ErrorCount) -> Place | None:
    """Return the error's place, if that is exact enough to know the cell again."""
    place = error.place
    if not place or error.component is not Component.MEMORY:
        return None
    exact = place.address is not None or None not in (place.row, place.column)
    return place if exact else None


def _key(part: str, place: Place) -> Hashable:
    """Return what identifies a cell. Sources agree on an address, but not on names."""
    return (part, place) if place.address is None else place.address


def _page(place: Place) -> int | None:
    return None if place.address is None else place.address // PAGE_SIZE * PAGE_SIZE


def _row(part: str, place: Place) -> tuple[str, str, int] | None:
    return None if place.row is None else (part, place.bank, place.row)


def _with_error(
    known: Cell | None, error: ErrorCount, place: Place, now: float
) -> Cell:
    before = known or Cell("", place, now, 0)
    return Cell(
        error.part or before.part,
        before.place if place.row is None else place,
        now,
        min(before.errors + error.count, _MOST),
    )


def _due(cell: Cell, cells: Iterable[Cell], *, at_once: bool) -> list[Page]:
    """Return the pages to retire after an error in this cell, its own page first."""
    page, row = _page(cell.place), _row(cell.part, cell.place)
    near = [
        each
        for each in cells
        if _page(each.place) == page or (row and _row(each.part, each.place) == row)
    ]
    if not at_once and sum(each.errors for each in near) < REPEATS:
        return []
    found = ((_page(each.place), each.part) for each in reversed(near))
    return [Page(address, part) for address, part in found if address is not None]
