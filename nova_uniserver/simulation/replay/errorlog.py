"""Reads a log of hardware errors."""

import collections
import dataclasses
import logging
from pathlib import Path

from nova_uniserver.exception import BadInput
from nova_uniserver.policy.errors import ErrorCount
from nova_uniserver.simulation.replay import csvlog
from nova_uniserver.simulation.replay.records import Log

LOG = logging.getLogger(__name__)


def read(path: str | Path) -> Log:
    """Return each host's entries, oldest first, one for each distinct time."""
    try:
        csvlog.check_size(Path(path).stat().st_size)
        with Path(path).open(
            encoding="utf-8-sig", errors="surrogateescape", newline=""
        ) as file:
            records = csvlog.read(file, lambda note: LOG.warning("%s: %s", path, note))
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    except OSError as error:
        raise BadInput(f"{path}: cannot be read: {error.strerror}") from None
    spellings: dict[str, str] = {}
    hosts: dict[str, dict[float, collections.Counter[ErrorCount]]] = {}
    for host, time, found, _ in records:
        times = hosts.setdefault(spellings.setdefault(host.casefold(), host), {})
        totals = times.setdefault(time, collections.Counter())
        if found:
            totals[dataclasses.replace(found, count=0)] += found.count
    return {
        host: [
            (
                time,
                tuple(
                    dataclasses.replace(each, count=totals[each])
                    for each in sorted(totals, key=repr)
                ),
            )
            for time, totals in sorted(hosts[host].items())
        ]
        for host in sorted(hosts)
    }
