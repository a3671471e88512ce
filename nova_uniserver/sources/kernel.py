"""Tells whether the kernel keeps errors from EDAC or from rasdaemon.

Only root can enter debugfs and tracefs, which show it directly. The service's user
gets the same answer from the kernel's configuration, release and command line.
"""

import contextlib
import functools
import gzip
import itertools
import re
import zlib
from pathlib import Path

from nova_uniserver.conf.sources import SourceSettings

_MAX_BYTES = 16 * 2**20
# The files in /proc/sys refuse a read of 4 MiB or more with ENOMEM.
_CHUNK = 2**16
# Since 6.1, and in later releases of 5.15, poll() on a trace waits for buffer_percent.
_HEEDS_BUFFER_PERCENT = (5, 15)
# Here a machine check is traced even if the collector has taken it.
_TRACES_COLLECTED_ERRORS = (6, 1)
_COLLECTOR = (
    "the kernel's RAS_CEC keeps corrected memory errors to itself; boot with "
    "ras=cec_disable"
)


class Kernel:
    """The running kernel. A method that returns a cause returns "" for none."""

    def __init__(self, settings: SourceSettings) -> None:
        self._sys = settings.sysfs_root
        self._machine_checks = self._sys / "devices/system/machinecheck"
        #: Where proc, boot and usr are: beside a directory named sys, or our own.
        self._roots = [self._sys.parent] if self._sys.name == "sys" else []
        self._roots += [Path("/")] if settings.reads_this_machine else []

    def hides_from_edac(self) -> str:
        """Return why EDAC drivers that read machine checks get no corrected errors."""
        return self._ignores_corrected() or (_COLLECTOR if self._collects() else "")

    def hides_from_traces(self) -> str:
        """Return why rasdaemon gets no machine checks for corrected memory errors."""
        collects = self._collects() and self._version < _TRACES_COLLECTED_ERRORS
        return self._ignores_corrected() or (_COLLECTOR if collects else "")

    def retires_pages(self) -> bool:
        """Tell whether RAS_CEC gets the corrected errors, and so retires pages."""
        return self._collects() and not self._ignores_corrected()

    def lacks_machine_checks(self) -> bool:
        """Tell whether sysfs lists the CPUs, but no machine checks for them."""
        cpus = self._sys / "devices/system/cpu"
        return _is_dir(cpus) and not _is_dir(self._machine_checks)

    def never_wakes_rasdaemon(self) -> str:
        """Return why rasdaemon learns of events only when its trace buffer fills."""
        if self._version and self._version < _HEEDS_BUFFER_PERCENT:
            return ""
        remedy = "upgrade rasdaemon to 0.8.0 or later"
        for tracing in ("kernel/tracing", "kernel/debug/tracing"):
            path = self._sys / tracing / "instances/rasdaemon/buffer_percent"
            if percent := _read(path).strip():
                cause = f"the kernel does not wake rasdaemon, since {path} is not 0"
                return "" if percent == b"0" else f"{cause}; {remedy}"
        for root in self._roots if self._version else ():
            for folder in ("usr/local/sbin", "usr/sbin", "usr/bin"):
                with contextlib.suppress(OSError):
                    program = root / folder / "rasdaemon"
                    if _may_set_buffer_percent(program, program.stat().st_mtime_ns):
                        return ""
                    return (
                        f"the kernel does not wake rasdaemon, since {program} does "
                        f"not set buffer_percent to 0; {remedy}"
                    )
        return ""

    def _ignores_corrected(self) -> str:
        path = self._machine_checks / "machinecheck0/ignore_ce"
        if _read(path).strip() != b"1":
            return ""
        return "the kernel ignores corrected errors; boot without mce=ignore_ce"

    def _collects(self) -> bool:
        shown = _is_dir(self._sys / "kernel/debug/ras/cec")
        return shown or self._booted_with_collector

    @functools.cached_property
    def _booted_with_collector(self) -> bool:
        words = self._file("proc/cmdline").split()
        if not words or b"ras=cec_disable" in words:
            return False
        config = self._file(f"boot/config-{self._release}")
        config = config or self._file(f"lib/modules/{self._release}/config")
        with contextlib.suppress(OSError, EOFError, zlib.error):
            config = config or gzip.decompress(self._file("proc/config.gz"))
        return b"CONFIG_RAS_CEC=y" in config.splitlines()

    @functools.cached_property
    def _release(self) -> str:
        return self._file("proc/sys/kernel/osrelease").decode(errors="replace").strip()

    @property
    def _version(self) -> tuple[int, ...]:
        """Return the major and the minor number, or () if they are unknown."""
        found = re.match(r"(\d+)\.(\d+)", self._release)
        return tuple(map(int, found.groups())) if found else ()

    def _file(self, name: str) -> bytes:
        return next(filter(None, (_read(root / name) for root in self._roots)), b"")


@functools.lru_cache(maxsize=4)
def _may_set_buffer_percent(program: Path, changed: int) -> bool:
    """Look for the file's name in the program, since vendors backport the fix."""
    content = _read(program)
    return not content.startswith(b"\x7fELF") or b"buffer_percent" in content


def _is_dir(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return path.is_dir()
    return False


def _read(path: Path) -> bytes:
    """Return the content of a regular file, or nothing if it cannot be read."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                chunks = iter(functools.partial(file.read, _CHUNK), b"")
                return b"".join(itertools.islice(chunks, _MAX_BYTES // _CHUNK))
    return b""
