"""Reads an operator's files and folders into one log of all their hosts."""

import collections
import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from nova_uniserver.exception import BadInput
from nova_uniserver.policy.errors import ErrorCount, Severity
from nova_uniserver.reporting.text import printable
from nova_uniserver.simulation.replay import formats, merging, naming
from nova_uniserver.simulation.replay.records import Entry, Log, Record, Witness

LOG = logging.getLogger(__name__)
MAX_FILES = 100_000

_Files = Mapping[Path, Sequence[Record]]


def read(*paths: str | Path) -> Log:
    """Return each host's entries, oldest first, one for each distinct time.

    Hosts whose names differ only in case are one, under the first spelling. A host
    whose logs have neither an error nor a date has no entries.
    """
    notes = collections.defaultdict[str, list[Path]](list)
    files = _read_files([Path(each) for each in paths], notes)
    for note, (first, *more) in notes.items():
        others = f" and {len(more)} more" if more else ""
        LOG.warning("%s", printable(f"{first}{others}: {note}"))
    log = {}
    for host, own in sorted(_by_host(files).items()):
        log[host] = entries = _entries(own.values())
        if len(files) > 1 or host not in {r.host for f in own.values() for r in f}:
            count = sum(error.count for _, errors in entries for error in errors)
            names = ", ".join(map(str, own))
            LOG.info("%s", printable(f"{host}: {count:,} errors in {names}"))
    return log


def _read_files(paths: Sequence[Path], notes: dict[str, list[Path]]) -> _Files:
    files = {}
    for given in paths:
        found = False
        for path in _walk(given) if given.is_dir() else [given]:
            said: list[str] = []
            try:
                files[path], found = formats.read(path, said.append), True
            except BadInput as error:
                if path == given or not isinstance(error, formats.UnknownFormat):
                    raise BadInput(f"{path}: {error}") from None
                said = [f"left out: {error}"]
            for note in said:
                notes[note].append(path)
        if not found:
            raise BadInput(f"{given}: holds no log; expected {formats.EXPECTED}")
    return files


def _walk(folder: Path) -> list[Path]:
    """Return the regular files below a folder, without the hidden ones."""

    def refuse(error: OSError) -> None:
        raise BadInput(f"{error.filename}: cannot be read: {error.strerror}")

    found: list[Path] = []
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(each for each in folders if not each.startswith("."))
        paths = (Path(parent, each) for each in sorted(names) if each[0] != ".")
        # SQLite's own files beside a database can be empty, but are no host's log.
        found += (
            each
            for each in paths
            if each.is_file()
            and not each.name.endswith(("-wal", "-shm", ".db-journal"))
        )
        if len(found) > MAX_FILES:
            raise BadInput(f"{folder}: holds more than {MAX_FILES:,} files")
    return found


def _by_host(files: _Files) -> dict[str, dict[Path, list[Record]]]:
    """Return each host's records in each of its files."""
    named = list(_named(files))
    spellings: dict[str, str] = {}
    for host, _, _ in named:
        spellings.setdefault(host.casefold(), host)
    # Logs differ in whether they give the domain, but one file means what it says.
    full = naming.full_names(spellings) if len(files) > 1 else {}
    hosts: dict[str, dict[Path, list[Record]]] = {}
    for host, path, records in named:
        name = spellings[full.get(host.casefold(), host.casefold())]
        hosts.setdefault(name, {}).setdefault(path, []).extend(records)
    return hosts


def _named(files: _Files) -> Iterator[tuple[str, Path, list[Record]]]:
    """Yield each file's records by host: the log's own, the file's or the folder's."""
    groups: dict[Path, dict[str, list[Record]]] = {}
    in_folder = collections.defaultdict[Path, set[str]](set)
    for path, records in files.items():
        groups[path] = {} if records else {"": []}
        hosts = groups[path]
        for each in records:
            from_csv = each.account.witness is Witness.CSV
            has_name = from_csv or each.host not in naming.NAMELESS
            hosts.setdefault(each.host if has_name else "", []).append(each)
        if not naming.from_file(path):
            in_folder[naming.folder_of(path)].update(filter(None, hosts))
    for path, hosts in groups.items():
        folder = naming.folder_of(path)
        otherwise = (
            _only(filter(None, hosts))
            or naming.from_file(path)
            or _only(in_folder[folder])
            or folder.name
            or "localhost"
        )
        for host, own in hosts.items():
            yield host or otherwise, path, own


def _only(names: Iterable[str]) -> str:
    first, *more = list(names) or [""]
    return "" if more else first


def _entries(files: Iterable[Sequence[Record]]) -> list[Entry]:
    files = list(files)
    totals: dict[float, dict[ErrorCount, int]] = {
        each.time: {} for records in files for each in records if not each.error
    }
    for time, error in merging.distinct(files):
        counts, key = totals.setdefault(time, {}), dataclasses.replace(error, count=0)
        counts[key] = counts.get(key, 0) + error.count
    return [
        (time, tuple(dataclasses.replace(e, count=counts[e]) for e in _sorted(counts)))
        for time, counts in sorted(totals.items())
    ]


def _sorted(errors: Iterable[ErrorCount]) -> list[ErrorCount]:
    """Return errors of one time in an order that does not depend on the file's."""
    return sorted(errors, key=lambda e: (list(Severity).index(e.severity), repr(e)))
