"""The kernel's interface for retiring a page, and the other programs that use it."""

import configparser
import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from nova_uniserver.compat import privsep
from nova_uniserver.conf.sources import SourceSettings
from nova_uniserver.sources.kernel import Kernel

# Since this release, the kernel reports success for a page that is retired already.
_REPEATABLE = (5, 10)
# The words with which both rasdaemon and mcelog are told to retire pages.
_RETIRING = ("soft", "hard", "soft-then-hard")
_RASDAEMON_PROGRAMS = (
    "usr/local/sbin/rasdaemon",
    "usr/sbin/rasdaemon",
    "usr/bin/rasdaemon",
)
# Only root may read the daemon's environment, so these files of its unit stand in.
_RASDAEMON_FILES = ("etc/sysconfig/rasdaemon", "etc/default/rasdaemon")
_ASSIGNMENT = re.compile(r"""^[ \t]*(\w+)[ \t]*=[ \t]*["']?([\w-]*)""", re.MULTILINE)


class SoftOffline:
    """It needs Nova's library for the write, but no running service."""

    def __init__(
        self,
        sources: SourceSettings,
        write: Callable[[Path, str], object] = privsep.write_file,
    ) -> None:
        self._sys, self._root = sources.sysfs_root, sources.sysfs_root.parent
        self._file = self._sys / "devices/system/memory/soft_offline_page"
        self._kernel, self._write = Kernel(sources), write

    def retire(self, address: int) -> str:
        """Move the page's content elsewhere and take the page out of use, or raise.

        Return the name of a pool of huge pages that has lost a page for good, or "".
        The kernel dissolves a huge page that it retires, but Nova goes on counting it.
        """
        before = self._pools()
        self._write(self._file, f"{address:#x}")
        for pool, size in self._pools().items():
            if size + 1 == before.get(pool):
                with contextlib.suppress(OSError):
                    self._write(pool, str(size + 1))
                if self._pools().get(pool) == size:
                    return f"{pool.parent.name} of {pool.parents[2].name}"
        return ""

    def why_impossible(self) -> str:
        """Return why no page can be retired here, or ""."""
        if not privsep.AVAILABLE:
            return "this release of Nova has no privsep context"
        try:
            if os.statvfs(self._file).f_flag & os.ST_RDONLY:
                return f"{self._sys} is mounted read-only"
        except OSError as error:
            return f"{self._file} cannot be used: {error.strerror}"
        if self._text("proc/sys/vm/enable_soft_offline").strip() == "0":
            return "the sysctl vm.enable_soft_offline is 0"
        release = re.findall(r"\d+", self._text("proc/sys/kernel/osrelease"))[:2]
        if release and tuple(map(int, release)) < _REPEATABLE:
            return "a kernel before 5.10 reports a retired page as busy"
        return ""

    def other_retirer(self) -> str:
        """Return who else retires pages here, or "" if nobody is known to."""
        if self._kernel.retires_pages():
            return "the kernel's RAS_CEC"
        running = {_read(p / "comm").strip() for p in self._root.glob("proc/[0-9]*")}
        if b"rasdaemon" in running and self._rasdaemon_retires():
            return "rasdaemon"
        return "mcelog" if b"mcelog" in running and self._mcelog_retires() else ""

    def _rasdaemon_retires(self) -> bool:
        programs = (_read(self._root / each) for each in _RASDAEMON_PROGRAMS)
        program = next(filter(None, programs), b"")
        text = "\n".join(map(self._text, _RASDAEMON_FILES))
        values = {name: word.lower() for name, word in _ASSIGNMENT.findall(text)}
        # Each feature is an option of the build. Rows take the place of pages.
        rows = values.get("ROW_CE_ACTION") if b"ROW_CE_ACTION" in program else None
        if rows in (*_RETIRING, "account"):
            return rows in _RETIRING
        # A missing or unknown word means soft.
        pages = values.get("PAGE_CE_ACTION")
        return b"PAGE_CE_ACTION" in program and pages not in ("off", "account")

    def _mcelog_retires(self) -> bool:
        lines = self._text("etc/mcelog/mcelog.conf").splitlines()
        file = configparser.RawConfigParser(strict=False, allow_no_value=True)
        with contextlib.suppress(configparser.Error):
            file.read_file(["[global]", *(x.partition("#")[0].strip() for x in lines)])
        return file.get("page", "memory-ce-action", fallback="off") in _RETIRING

    def _pools(self) -> dict[Path, int]:
        """Return the size of each NUMA node's pools of huge pages."""
        files = self._sys.glob("devices/system/node/node*/hugepages/*/nr_hugepages")
        return {each: int(_read(each) or 0) for each in files}

    def _text(self, name: str) -> str:
        return _read(self._root / name).decode("utf-8-sig", errors="replace")


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
