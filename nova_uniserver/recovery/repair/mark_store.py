"""Keeps the marks in force when their aggregate is deleted or renamed."""

import threading
from collections.abc import Mapping
from http import HTTPStatus

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import (
    FLEET,
    NAME,
    Login,
    Marks,
    MarkStore,
    key_of,
)
from nova_uniserver.exception import Refused
from nova_uniserver.recovery import WHO
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor

# No command removes this mark, so it goes missing only together with all the others.
_LOGIN = key_of(Login, FLEET)
_RENAMED = "renamed aggregate"


class RestoringMarkStore(MarkStore):
    """Goes by the marks that it last saw while Nova has lost them."""

    def __init__(self, api: ComputeApi, rack_key: str) -> None:
        super().__init__(api, rack_key)
        self._lock = threading.RLock()
        self._remembered: dict[str, str] = {}
        self._lost = False

    def read(self) -> Marks:
        with self._lock:
            return super().read()

    def repair(self, marks: Marks, executor: Executor) -> None:
        """Write lost marks back, and report an aggregate that has been renamed."""
        if self._lost:
            executor.write(lambda: self._store({}))
        for name in set(marks.aggregates) - {NAME}:
            predicate = (
                f"finds its marks in the aggregate {name!r}, and goes by them; rename "
                f"it back to {NAME!r}, where older releases look for them"
            )
            executor.report_once(Kind.FAULT, predicate, topic=_RENAMED)
        if marks.aggregates == (NAME,):
            executor.clear_alerts(_RENAMED)

    def _completed(self, metadata: dict[str, str]) -> dict[str, str]:
        self._lost = _LOGIN in self._remembered and _LOGIN not in metadata
        self._remembered = self._remembered | metadata if self._lost else metadata
        return self._remembered

    def _store(self, metadata: Mapping[str, str | None]) -> None:
        with self._lock:
            try:
                self._store_with_the_lost(metadata)
            except Refused as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
                self.read()
                self._store_with_the_lost(metadata)

    def _store_with_the_lost(self, metadata: Mapping[str, str | None]) -> None:
        merged = {**self._remembered, **metadata}
        super()._store(merged if self._lost else metadata)
        self._remembered = {key: text for key, text in merged.items() if text}
        if self._lost:
            self._lost = False
            events.emit(
                Kind.FAULT,
                f"{WHO} has written its marks to the aggregate {NAME!r} again, because "
                "they were deleted; repeat any pause or order of the last minute",
            )
