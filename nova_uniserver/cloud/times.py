"""Reads Nova's times, which are in UTC whether or not they say so."""

import datetime


def seconds(moment: str | datetime.datetime) -> float:
    """Return a time from the API, or from one of Nova's objects, as a Unix time."""
    if isinstance(moment, str):
        moment = datetime.datetime.fromisoformat(moment.removesuffix("Z") + "Z")
    return moment.timestamp()


def changes_since(moment: float) -> dict[str, str]:
    """Return the filter for all that has changed since this Unix time."""
    when = datetime.datetime.fromtimestamp(moment, datetime.UTC)
    return {"changes-since": f"{when:%Y-%m-%dT%H:%M:%SZ}"}
