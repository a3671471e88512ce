"""A smartctl that answers from files."""

import json
import shlex
from pathlib import Path

from tests.unit.sources.polling import Host

# Prints the file named for its last argument, and exits with the number beside it.
SMARTCTL = """\
for last; do :; done
cd "${0%/*}" && echo >>calls && cat "./$last"
exit "$(cat "./$last.status")"
"""


def case(name):
    return json.loads((Path(__file__).parent / f"cases/smart-{name}.json").read_text())


def said(message):
    return {"smartctl": {"messages": [{"string": message}]}}


class Disks:
    def __init__(self, root):
        self.root, self.command = root, ["sh", str(root / "answer")]
        (root / "answer").write_text(SMARTCTL)

    def answer(self, name, text, status=0):
        (self.root / f"{name}.status").write_text(str(status))
        draft = self.root / "draft"
        draft.write_text(text if isinstance(text, str) else json.dumps(text))
        draft.replace(self.root / name)

    def scan(self, *names):
        self.answer("--scan", {"devices": [{"name": n, "type": "scsi"} for n in names]})

    def disk(self, name="sda", serial="S1", passed=True, status=0, **more):
        head = {
            "smartctl": {},
            "serial_number": serial,
            "smart_status": {"passed": passed},
        }
        self.answer(name, head | more, status)

    def ata(self, *rows, **more):
        table = [{"id": i, "name": n, "raw": {"string": raw}} for i, n, raw in rows]
        self.disk(ata_smart_attributes={"table": table}, **more)

    def host(self, *names):
        devices = [[each] for each in names]
        return Host(
            self.root, "smart", smartctl_command=self.command, smart_devices=devices
        )

    def config(self, sysfs_root):
        path = self.root / "nova.conf"
        path.write_text(
            f"[uniserver_sources]\nsysfs_root = {sysfs_root}\n"
            f"smartctl_command = {shlex.join(self.command)}\n"
        )
        return path
