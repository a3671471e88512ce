"""Reads the BMC's system event log with ipmitool."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from nova_uniserver import programs
from nova_uniserver.conf.bmc import IPMITOOL
from nova_uniserver.sources.base import NothingToRead, SourceError
from nova_uniserver.sources.bmc import log, sel
from nova_uniserver.sources.bmc.entries import Entry

# ipmitool 1.8.19 prints dates in the local zone and language. sudo passes both on.
_PLAIN_DATES = ("env", "TZ=UTC", "LC_ALL=C")
_RECORD_BYTES = 16
_SIZES = re.compile(r"^Entries *: *(\d{1,5})\s+Free Space *: *(\d{1,5})", re.M)
_SBIN = ("/usr/local/sbin", "/usr/sbin", "/sbin")


class IpmiLog:
    identity = "ipmi"

    def __init__(self, command: Sequence[str]) -> None:
        self._command = tuple(command)

    def status(self) -> log.Status:
        text = self._run("info", log.STATUS_TIMEOUT)
        if not (sizes := _SIZES.search(text)):
            raise SourceError("ipmitool sel info: its output is not understood")
        return log.Status(text, int(sizes[1]), int(sizes[2]) < _RECORD_BYTES)

    def entries(self, status: log.Status) -> Sequence[Entry]:
        if status.size > log.MAX_ENTRIES:
            raise log.TooLong
        found = sel.parse(self._run("elist", log.LIST_TIMEOUT)) if status.size else []
        # ipmitool exits with 0 if the BMC stops answering halfway.
        if len(found) < status.size and len(found) < (size := self.status().size):
            raise SourceError(
                f"ipmitool sel elist gives {len(found)} of {size} entries"
            )
        return found

    def _run(self, action: str, timeout: float) -> str:
        """Run one of the two commands that the manual's line for sudoers allows."""
        command, name = self._runnable(), f"ipmitool sel {action}"
        try:
            done = programs.run([*_PLAIN_DATES, *command, "sel", action], timeout)
        except OSError as error:
            raise SourceError(f"{name} cannot be run: {error.strerror}") from None
        if done is None:
            raise SourceError(f"{name}: no answer within {timeout:g} s")
        if not done.returncode:
            return done.stdout
        why = done.stderr.strip()[:200] or f"it exits with {done.returncode}"
        if "Could not open device" in why:
            raise NothingToRead(f"{name}: {why}; load ipmi_si and ipmi_devintf")
        if Path(command[0]).name == "sudo" and re.search(r"sudo|^Sorry", why):
            raise log.Refused(f"{name}: {why}; allow ipmitool in sudoers")
        raise SourceError(f"{name}: {why}")

    def _runnable(self) -> Sequence[str]:
        """Return the command to run. sudo is not asked for a missing program."""
        if self._command != IPMITOOL:
            return self._command
        path = os.pathsep.join([*os.get_exec_path(), *_SBIN])
        if not (program := shutil.which("ipmitool", path=path)):
            raise NothingToRead("ipmitool is not installed")
        return [program] if os.geteuid() == 0 else self._command
