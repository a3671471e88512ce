"""Keeps the marks in force when their aggregate is deleted or renamed."""

import threading
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import (
    FLEET,
    NAME,
    Login,
    Marks,
    key_of,
)
from nova_uniserver.cloud.marks.cached import CachingMarkStore
from nova_uniserver.exception import Refused, Unreachable
from nova_uniserver.recovery import WHO
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind
from nova_uniserver.reporting.executor import Executor

# No command removes this mark, so it goes missing only together with all the others.
_LOGIN = key_of(Login, FLEET)
_RENAMED = "renamed aggregate"
# The marks in one request. Nova refuses a request of more than 112 KiB.
_BATCH = 150


class RestoringMarkStore(CachingMarkStore):
    """Goes by the marks that it last saw while Nova has lost them.

    Many threads use it at once. Its lock guards only its memory, and no request.
    """

    def __init__(self, api: ComputeApi, rack_key: str) -> None:
        self._thread = threading.local()
        super().__init__(api, rack_key)
        self._lock = threading.Lock()
        self._remembered: dict[str, str] = {}
        self._lost = self._restoring = False
        #: How often the memory has been updated, and the writes that are under way.
        self._version = self._writes = 0
        self._unreadable: tuple[str, ...] = ()

    @property
    def _own(self) -> list[Any]:
        """The aggregates as this thread has read them. Another's may be older."""
        return getattr(self._thread, "own", [])

    @_own.setter
    def _own(self, aggregates: list[Any]) -> None:
        self._thread.own = aggregates

    def read(self) -> Marks:
        self._thread.version = self._version
        return super().read()

    def repair(self, marks: Marks, executor: Executor) -> None:
        """Write lost marks back, and report a renamed aggregate or a mangled mark."""
        if self._lost and not self._writes:
            executor.write(lambda: self._store({}))
        for name in set(marks.aggregates) - {NAME}:
            predicate = (
                f"finds its marks in the aggregate {name!r}, and goes by them; rename "
                f"it back to {NAME!r}, where older releases look for them"
            )
            executor.report_once(
                Kind.FAULT, predicate, topic=_RENAMED, reason="aggregate_renamed"
            )
        if marks.aggregates == (NAME,):
            executor.clear_alerts(_RENAMED)
        for key in set(self._unreadable) - set(marks.unreadable):
            executor.clear_alerts(key)
        self._unreadable = marks.unreadable
        for key in marks.unreadable:
            words = f"cannot read {key}; unset it in aggregate {NAME}"
            executor.report_once(Kind.FAULT, words, topic=key, reason="mark_unreadable")

    def _completed(self, metadata: dict[str, str]) -> dict[str, str]:
        with self._lock:
            lost = _LOGIN in self._remembered and _LOGIN not in metadata
            marks = self._remembered | metadata if lost else metadata
            # What another thread has read or written meanwhile may be newer.
            if self._thread.version == self._version:
                self._remembered, self._lost = marks, lost
                self._version += 1
            return marks

    def _store(self, metadata: Mapping[str, str | None]) -> None:
        try:
            self._store_with_lost_marks(metadata)
        except Refused as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            self.read()
            self._store_with_lost_marks(metadata)

    def _store_with_lost_marks(self, metadata: Mapping[str, str | None]) -> None:
        # Lost marks are written back alone, or they could overwrite a newer one.
        with self._lock:
            if self._restoring:
                raise Unreachable("the deleted marks are being written back")
            restoring = self._restoring = self._lost and not self._writes
            merged = {**self._remembered, **metadata} if restoring else metadata
            self._writes += 1
        try:
            # The marks count as lost until the login is back, so it goes last.
            keys = sorted(merged, key=lambda key: key == _LOGIN)
            for start in range(0, len(keys), _BATCH):
                super()._store({k: merged[k] for k in keys[start : start + _BATCH]})
            with self._lock:
                merged = {**self._remembered, **metadata}
                self._remembered = {key: text for key, text in merged.items() if text}
                self._lost &= not restoring
                self._version += 1
        finally:
            with self._lock:
                self._writes, self._restoring = self._writes - 1, False
        if restoring:
            events.emit(
                Kind.FAULT,
                f"{WHO} has written its marks to the aggregate {NAME!r} again, because "
                "they were deleted; repeat any pause or order of the last minute",
                reason="marks_restored",
            )
