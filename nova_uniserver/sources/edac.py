"""The kernel's EDAC counters: memory controllers and CPU caches."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.policy.errors import Component, ErrorCount, Severity
from nova_uniserver.sources import sysfs
from nova_uniserver.sources.base import (
    Cursor,
    NothingToRead,
    Reading,
    SourceError,
    add_up,
)
from nova_uniserver.sources.kernel import Kernel

_FILES = {"ce_count": Severity.CORRECTED, "ue_count": Severity.UNCORRECTED}
_AGE = "seconds_since_reset"
_WRAP = 2**32
# By mc_name, drivers that get errors from the firmware or poll the controller.
_WITHOUT_MACHINE_CHECKS = ("ghes_edac", "IE31200")


@dataclasses.dataclass(frozen=True)
class _Counter:
    path: Path
    component: Component
    #: A cache is named by its folder, and memory by finer counters.
    part: str = ""

    def dimms(self) -> dict[str, int]:
        return {} if self.part else _dimm_counts(self.path)

    def errors(
        self, count: int, before: Mapping[str, int], now: Mapping[str, int]
    ) -> list[ErrorCount]:
        severity = _FILES[self.path.name]
        return [
            ErrorCount(self.component, severity, n, label or (self.part if n else ""))
            for label, n in _share_out(count, before, now).items()
        ]


@dataclasses.dataclass(frozen=True)
class _Value:
    count: int
    #: Seconds since the counter was reset, where the kernel says.
    age: int | None


class EdacSource:
    name = "edac"
    components = (Component.MEMORY, Component.CPU)
    survives_reboot = False
    overlaps = True
    reads_files = True

    def __init__(self, settings: SourceSettings) -> None:
        self.optional = self.name not in settings.enabled
        self._root = settings.sysfs_root / "devices/system/edac"
        self._kernel = Kernel(settings)
        # The cursor must not change while nothing happens, so the ages in it grow old.
        # These are the last poll's, which show a reset more surely.
        self._ages: dict[str, int | None] = {}

    def totals(self) -> Sequence[ErrorCount]:
        return add_up(
            error
            for counter in _discover(self._root).values()
            for error in counter.errors(
                sysfs.counter(counter.path), {}, counter.dimms()
            )
        )

    def read(self, cursor: Cursor | None, now: float) -> Reading:
        counters = _discover(self._root)
        # A counter that cannot be read keeps its entry, and later goes on from it.
        entries = dict(cursor or {})
        values, faults = _read_values(counters)
        if not any(counters[key].component is Component.MEMORY for key in values):
            raise SourceError(faults[0])
        faults += [f"{self._root / k}: is gone" for k in entries if k not in counters]
        errors = []
        for key, value in values.items():
            entry = entries.get(key, {})
            before = _Value(entry["count"], entry["age"]) if entry else None
            new, kept = self._compare(key, before, value)
            if kept != before:
                now_by_dimm = counters[key].dimms()
                entries[key] = {**dataclasses.asdict(kept), "dimms": now_by_dimm}
                if new:
                    # After a reset, all that the DIMMs hold is new as well.
                    old = entry.get("dimms", {}) if new != value.count else {}
                    errors += counters[key].errors(new, old, now_by_dimm)
        return Reading(
            add_up(errors),
            entries,
            sorted(set(faults)),
            watches={counters[key].component for key in values},
            unwatched=self._unwatched(),
        )

    def sees_memory(self) -> bool:
        """Tell whether there is a memory controller whose counters can move."""
        return bool(_controllers(self._root)) and not self._unwatched()

    def _unwatched(self) -> dict[Component, str]:
        """Return why the counters of corrected memory errors cannot move, if so."""
        if not (cause := self._kernel.hides_from_edac()):
            return {}
        drivers = (sysfs.text_or_empty(c / "mc_name") for c in _controllers(self._root))
        unaffected = any(each in _WITHOUT_MACHINE_CHECKS for each in drivers)
        return {} if unaffected else {Component.MEMORY: cause}

    def _compare(
        self, key: str, before: _Value | None, value: _Value
    ) -> tuple[int, _Value]:
        """Return the counter's new errors, and the value to keep in the cursor."""
        last_age, self._ages[key] = self._ages.get(key), value.age
        if before is None:
            return 0, value
        last = before if last_age is None else _Value(before.count, last_age)
        if _was_reset(last, value):
            return value.count, value
        if value.count == before.count:
            return 0, value if before.age is None else before
        return _growth(last, value), value


def _was_reset(before: _Value, after: _Value) -> bool:
    return before.age is not None and after.age is not None and after.age < before.age


def _growth(before: _Value, after: _Value) -> int:
    """Return the new errors of a counter that was not reset, but may have wrapped."""
    if after.count >= before.count:
        return after.count - before.count
    if before.age is None or after.age is None:
        return 0
    # A reset may have gone unseen while the service was down, so the age alone is
    # no proof of a wrap: the way over the top must also be the shorter one.
    over_the_top = after.count + _WRAP - before.count
    return over_the_top if over_the_top < _WRAP // 2 else 0


def _discover(root: Path) -> dict[str, _Counter]:
    """Return the counters of one level, since each error counts at every level."""
    if not (controllers := _controllers(root)):
        raise NothingToRead(
            f"no memory controller in {root / 'mc'}: no ECC memory, no EDAC driver "
            "is loaded, or the firmware keeps the errors to itself; load the driver, "
            "or let the firmware pass errors to the operating system"
        )
    places = [(each, Component.MEMORY, "") for each in controllers]
    places += [
        (each, Component.CPU, str(each.relative_to(root)))
        for each in _cache_blocks(root)
    ]
    return {
        str((folder / name).relative_to(root)): _Counter(folder / name, component, part)
        for folder, component, part in places
        for name in _FILES
    }


def _controllers(root: Path) -> list[Path]:
    return [each for each in _folders(root / "mc") if re.fullmatch(r"mc\d+", each.name)]


def _cache_blocks(root: Path) -> Iterator[Path]:
    """Yield each <device>/<instance>/<block> with counters. Drivers name them."""
    for device in _folders(root):
        if device.name in ("mc", "pci"):
            continue
        for instance in _folders(device):
            for block in _folders(instance):
                if any(each.name in _FILES for each in sysfs.entries(block)):
                    yield block


def _folders(folder: Path) -> list[Path]:
    # Links lead out of the tree, or back into it.
    return [
        each
        for each in sysfs.entries(folder)
        if each.is_dir() and not each.is_symlink()
    ]


def _read_values(counters: dict[str, _Counter]) -> tuple[dict[str, _Value], list[str]]:
    """Return the values that can be read, and why the others cannot."""
    values = {}
    faults: list[str] = []
    for key, counter in counters.items():
        # The age comes first. After the count, a reset between the two would pair
        # the old count with a new age, and make all of it look new.
        age = _age(counter.path.with_name(_AGE), faults)
        try:
            values[key] = _Value(sysfs.counter(counter.path), age)
        except SourceError as error:
            faults.append(str(error))
    return values, faults


def _age(path: Path, faults: list[str]) -> int | None:
    try:
        return sysfs.number(path, sysfs.text(path), _WRAP)
    except SourceError as error:
        # Caches have no such file.
        if not isinstance(error.__cause__, FileNotFoundError):
            faults.append(str(error))
        return None


def _dimm_counts(counter: Path) -> dict[str, int]:
    """Return the nonzero counts by DIMM, for a controller's ce_count or ue_count.

    The controller's own count is the authority. These only say where its errors are.
    """
    found = collections.Counter[str]()
    for file, label, place in _dimm_files(counter.parent, counter.name):
        with contextlib.suppress(SourceError):
            if count := sysfs.counter(file):
                # The ranks of one DIMM share its label.
                found[label or f"{counter.parent.name}/{place}"] += count
    return dict(found)


def _share_out(
    total: int, before: Mapping[str, int], now: Mapping[str, int]
) -> dict[str, int]:
    """Divide new errors among the DIMMs. Those of no DIMM are under ""."""
    shares = {}
    for label, count in now.items():
        if (share := min(total, count - before.get(label, 0))) > 0:
            shares[label], total = share, total - share
    return shares | {"": total} if total or not shares else shares


def _dimm_files(controller: Path, name: str) -> Iterator[tuple[Path, str, str]]:
    """Yield each DIMM's counter, label and folder. Two layouts would count twice."""
    folders = sysfs.entries(controller)
    dimms = [each for each in folders if re.fullmatch(r"(dimm|rank)\d+", each.name)]
    if dimms := [each for each in dimms if (each / f"dimm_{name}").exists()]:
        for each in dimms:
            label = sysfs.text_or_empty(each / "dimm_label")
            yield each / f"dimm_{name}", label, each.name
        return
    for row in (each for each in folders if re.fullmatch(r"csrow\d+", each.name)):
        if name == "ue_count":
            yield row / name, "", row.name
        for file in sysfs.entries(row):
            if channel := re.fullmatch(rf"(ch\d+)_{name}", file.name):
                label = sysfs.text_or_empty(row / f"{channel[1]}_dimm_label")
                yield file, label, f"{row.name}/{channel[1]}"
