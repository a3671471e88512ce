"""Makes errors up from a file of values, one value per interval."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from nova_uniserver.conf.injector import InjectorSettings
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.errors import Component, ErrorCount
from nova_uniserver.policy.health import injection
from nova_uniserver.policy.health.margins import Margins
from nova_uniserver.sources.base import Cursor, Reading, SourceError
from nova_uniserver.sources.values import ValuesFile

#: The most values that one read takes. Any further delay is written off.
MAX_CATCH_UP = 10_000


@dataclasses.dataclass(frozen=True)
class _Place:
    #: The next value, and when it is to be taken.
    index: int
    due: float
    #: The values in which the index counts.
    length: int
    digest: str


class InjectorSource:
    """Injects the errors that have come due at each read. It has no timer."""

    name = "injector"
    survives_reboot = True
    keeps_its_place = True
    components = (Component.MEMORY,)
    #: Made-up errors are no evidence that real ones would be seen.
    synthetic = True

    def __init__(
        self, settings: InjectorSettings, margins: Callable[[], Margins]
    ) -> None:
        self._settings = settings
        self._margins = margins
        self._file = ValuesFile(settings.values_file)
        self._injected = 0

    def totals(self) -> Sequence[ErrorCount]:
        """Return the errors that this process has injected."""
        return [injection.as_errors(self._injected)]

    def read(self, cursor: Cursor | None, now: float) -> Reading:
        try:
            self._file.refresh()
        except BadInput as error:
            raise SourceError(str(error)) from None
        values, interval = self._file.values, self._settings.interval
        if cursor is None:
            place = _Place(0, now + interval, len(values), self._file.digest)
            return Reading((), dataclasses.asdict(place))
        place = _Place(**cursor)
        # A file is empty for a moment while it is rewritten, which is no new start.
        if not values:
            return Reading((), cursor)
        place = self._follow(place, now)
        after = _advance(place, now, interval)
        errors = self._inject(range(place.index, after.index))
        return Reading(errors, dataclasses.asdict(after))

    def _follow(self, place: _Place, now: float) -> _Place:
        """Return the place in a changed file: the same if it only grew, else 0."""
        if place.digest == self._file.digest:
            return place
        grown = self._file.starts_with(place.length, place.digest)
        # Time spent waiting for values is not made up, or they would come at once.
        running = grown and place.index < place.length
        return _Place(
            index=place.index if grown else 0,
            due=place.due if running else max(place.due, now),
            length=len(self._file.values),
            digest=self._file.digest,
        )

    def _inject(self, indexes: range) -> Sequence[ErrorCount]:
        margins, values = self._margins(), self._file.values
        count = sum(
            injection.errors_for(self._settings, margins, values[index], index)
            for index in indexes
        )
        self._injected += count
        return [injection.as_errors(count)] if count else []


def _advance(place: _Place, now: float, interval: float) -> _Place:
    """Return the place after all the values that are due."""
    if place.index >= place.length:
        return place
    # The clock may have been set back.
    due = min(place.due, now + interval)
    steps = max(0, math.floor((now - due) / interval) + 1)
    return dataclasses.replace(
        place,
        index=min(place.index + min(steps, MAX_CATCH_UP), place.length),
        due=due + steps * interval,
    )
