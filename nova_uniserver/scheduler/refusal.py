"""Adds to Nova's NoValidHost the rule that has refused the request."""

import threading
from collections.abc import Iterator
from typing import Any

import oslo_messaging
from nova import exception

from nova_uniserver.compat.scheduler import IMPOSSIBLE, Select
from nova_uniserver.policy.scheduling import refusals

#: Nova's scheduler wraps its NoValidHost, to keep it out of the log.
REFUSALS = (exception.NoValidHost, oslo_messaging.ExpectedException)


class _Trace(threading.local):
    #: The filter that ran last, and the rule of ours that left it no host.
    filter: object = None
    rule: str | None = None


_TRACE = _Trace()


class TracedFilters(list[Any]):
    """Notes each filter as Nova takes it up. Nova stops at one that leaves no host."""

    def __iter__(self) -> Iterator[Any]:
        for each in super().__iter__():
            _TRACE.filter = each
            yield each


def note_rule(rule: str) -> None:
    """Record that a rule of our filter has left no host."""
    _TRACE.rule = rule


def clear() -> None:
    """Record that no filter has refused this thread's request."""
    _TRACE.filter = _TRACE.rule = None


def because(rule: str) -> Exception:
    """Return a NoValidHost that names this rule."""
    error: Exception = exception.NoValidHost(reason=refusals.sentence(rule))
    return error


def explaining(select: Select, request: Any) -> Select:
    """Return a select whose refusals name their rule."""

    def explained(spec: Any) -> Any:
        clear()
        try:
            return select(spec)
        except REFUSALS as error:
            cause = error.exc_info[1] if hasattr(error, "exc_info") else error
            reason = str(cause.kwargs.get("reason", ""))
            # A request filter of Nova's has given a reason of its own.
            if not isinstance(cause.__context__, IMPOSSIBLE):
                reason = f"{reason} {refusals.sentence(_rule(request))}".strip()
            raise exception.NoValidHost(reason=reason) from None

    return explained


def _rule(spec: Any) -> str:
    zone = bool("availability_zone" in spec and spec.availability_zone)
    if _TRACE.filter:
        name = type(_TRACE.filter).__name__
        return _TRACE.rule or refusals.by_filter(name, zone=zone)
    specs = spec.flavor.extra_specs if "extra_specs" in spec.flavor else {}
    return refusals.by_placement(
        zone=zone,
        traits=any(key.startswith("trait") for key in specs),
        checked="ignore_hosts" in spec and len(spec.ignore_hosts or ()) > 1,
    )
