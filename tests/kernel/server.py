"""Makes errors in the emulated machine, and collects what the service reports."""

import os
import struct
from pathlib import Path

from tools.labcloud.waiting import until

CARD, PORT = "0000:01:00.0", "0000:00:02.0"
# A machine check's status, and the processor's MCG_STATUS with it.
CORRECTED = 0x9C00000000000090, 0
POISONED = 0xBD000000000000C0, 5
FATAL = 0xB200000000000000, 5
# For MCi_MISC: a physical address that is exact to a cache line.
_CACHE_LINE = 0x86
_CASES = Path(__file__).parents[1] / "unit/sources/cases"
_TRACEFS = "/sys/kernel/tracing"
_PERCENT = "/sys/kernel/debug/tracing/instances/rasdaemon/buffer_percent"


def record(name, text):
    """Renew a file of the unit tests' data, if UNISERVER_RECORD is set."""
    if os.environ.get("UNISERVER_RECORD"):
        (_CASES / name).write_text(text)


class Server:
    def __init__(self, machine):
        self.machine, self.shell, self.call = machine, machine.shell, machine.call
        self._bmc_has_entries = False

    def boot(self):
        self.machine.boot()
        self._rasdaemon = None
        self.shell(f"rasdaemon --enable && cat {_PERCENT} >/tmp/default-percent")
        self.start_rasdaemon()

    def start_rasdaemon(self, *, as_shipped=False):
        """Start it anew. As Debian 12 ships it, the kernel never wakes it.

        Otherwise it is woken, and the service may read the setting that shows so.
        """
        self.shell(f"umount {_TRACEFS} || true")
        if not as_shipped:
            self.shell(f"mount -t tracefs -o gid=162,mode=750 tracefs {_TRACEFS}")
        if pid := self._rasdaemon:
            self.shell(f"kill {pid}; while [ -e /proc/{pid} ]; do sleep 0.1; done")
        percent = "$(cat /tmp/default-percent)" if as_shipped else 0
        self.shell(f"echo {percent} >{_PERCENT}; : >/tmp/rasdaemon.log")
        start = "rasdaemon --foreground --record >>/tmp/rasdaemon.log 2>&1 & echo $!"
        self._rasdaemon = int(self.shell(start))
        until(lambda: self._logged("Recording mce_record"), "rasdaemon's start")

    def start_afresh(self, *sources):
        """Start a service without a past. Each source that runs a program is slow."""
        self._sources = sources or ("rasdaemon", "aer", "pstore")
        self.shell("rm -rf /var/lib/nova/uniserver")
        self.restart()
        assert self.errors(polls=1) == []

    def restart(self):
        self.call("start", *self._sources)

    def errors(self, polls=2):
        """Return the new errors. With a second poll, one that is repeated shows."""
        found = []
        for _ in range(polls):
            self.result, self.health = self.call("poll")
            found += self.result.errors
        return found

    def machine_check(self, kind, address=0):
        status, processor = kind
        command = f"mce 0 1 {status:#x} {processor} {address:#x} {_CACHE_LINE:#x}"
        assert self.machine.monitor(command) == ""

    def recorded(self, inject, *arguments):
        """Make an error, and wait until rasdaemon has stored it."""
        before = self._logged("register inserted")
        inject(*arguments)
        until(lambda: self._logged("register inserted") > before, "rasdaemon's row", 60)

    def memory_error(self, kind, address):
        self.recorded(self.machine_check, kind, address)

    def corrected_pcie_error(self):
        """Report a bad TLP on PORT through the kernel, since QEMU delivers none."""
        request = struct.pack("<3Bx7I", 0, 2, 0, 0, 1 << 6, 0, 0, 0, 0, 0)
        self.shell(f"echo {request.hex()} | xxd -r -p >/dev/aer_inject")

    def log_in_bmc(self, sensor_type, offset, times=1):
        entry = f"0 0 2 0 0 0 0 0x20 0 4 {sensor_type} 1 0x6f {offset} 0xff 0xff"
        self.shell(f"yes raw 0x0a 0x44 {entry} | head -n {times} >/tmp/entries")
        self.shell("ipmitool exec /tmp/entries")
        self._bmc_has_entries = True

    def clear_bmc_log(self):
        if self._bmc_has_entries:
            # ipmitool sel clear takes QEMU's first reservation, 0, for a failure.
            reservation = self.shell("ipmitool raw 0x0a 0x42").split()
            words = " ".join(f"0x{each}" for each in reservation)
            self.shell(f"ipmitool raw 0x0a 0x47 {words} 0x43 0x4c 0x52 0xaa")
        self._bmc_has_entries = False

    def warn_of_drive(self, bits):
        path, name = "/machine/peripheral/nvme", "smart_critical_warning"
        self.machine.qmp("qom-set", path=path, property=name, value=bits)

    def allocate(self, content=b"in use"):
        """Return a function that gives the physical address of a new page of data."""
        command = self.call("allocate", content)
        return lambda: int(self.shell(command), 16) % 2**55 * 4096

    def corrupted_kib(self):
        return int(self.shell("grep HardwareCorrupted /proc/meminfo").split()[1])

    def _logged(self, words):
        return self.shell("cat /tmp/rasdaemon.log").count(words)
