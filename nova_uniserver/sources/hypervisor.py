"""Errors that the hypervisor counts itself."""

import reprlib
from collections.abc import Callable, Mapping, Sequence

from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.sources.base import Cursor, Reading, SourceError, add_up

_CALL = "getErrorsUniserver"
_MAX_COUNT = 2**64 - 1


class HypervisorSource:
    """Wraps the libvirt connection's getErrorsUniserver.

    The signature is our own: no arguments, and a list of totals since boot,
    each a mapping with a component, a severity and a count.
    """

    name = "hypervisor"
    survives_reboot = False
    overlaps = True

    def __init__(self, call: Callable[[], object]) -> None:
        self._call = call

    def totals(self) -> Sequence[ErrorCount]:
        try:
            answer = self._call()
        except Exception as error:
            raise SourceError(f"{_CALL} failed: {error}") from error
        if not isinstance(answer, list | tuple):
            raise SourceError(f"{_CALL} returned {reprlib.repr(answer)}, not a list")
        rows = [_parse(row, number) for number, row in enumerate(answer, 1)]
        if len(add_up(rows)) < len(rows):
            raise SourceError(f"{_CALL} gave two totals for one component and severity")
        return rows

    def read(self, cursor: Cursor | None, now: float) -> Reading:
        # A row that is left out keeps its total, or it would be news on its return.
        counts = dict(cursor or {})
        errors = []
        for total in self.totals():
            key = f"{total.component}/{total.severity}"
            new = total.count - counts.get(key, 0)
            if cursor is not None and new > 0:
                errors.append(ErrorCount(total.component, total.severity, new))
            counts[key] = total.count
        return Reading(errors, counts)


def _parse(row: object, number: int) -> ErrorCount:
    place = f"{_CALL}, row {number}"
    if not isinstance(row, Mapping):
        raise SourceError(f"{place}: {reprlib.repr(row)} is not a mapping")
    try:
        component, severity = Component(row["component"]), Severity(row["severity"])
        count = row["count"]
    except KeyError as error:
        raise SourceError(f"{place}: {error} is missing") from None
    except ValueError as error:
        raise SourceError(f"{place}: {error}") from None
    if type(count) is not int or not 0 <= count <= _MAX_COUNT:
        raise SourceError(f"{place}: {reprlib.repr(count)} is not a count")
    return ErrorCount(component, severity, count)
